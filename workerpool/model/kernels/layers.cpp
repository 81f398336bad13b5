// A linear layer, and a feed-forward pair of them whose inner values stay in the processor's cache.

#include "functions.h"
#include "product.h"

enum WeightType { FLOAT32, BFLOAT16, INT16, INT8 };  // As WEIGHT_TYPES in panels.py.

struct Layer {
  const void* weights;
  const float* affine;  // [2][columns]: the scale and the bias
  long columns, depth, type;
};

// [sequences][steps][depth]. Rows may overlap, as a convolution's windows do.
struct Source {
  const float* values;
  long steps, sequence_stride, step_stride;

  const float* row(long index) const { return values + index / steps * sequence_stride + index % steps * step_stride; }
};

// A layer, with a buffer for its input in the form that it multiplies.
class Stage {
 public:
  Stage(Layer layer, long rows)
      : layer(layer),
        rows(rows),
        groups((layer.depth + GROUP - 1) / GROUP),
        floats(allocate<float>(rows * (is_fixed() ? groups : padded(layer.depth)))),
        integers(allocate<int16_t>(is_fixed() ? rows * padded(layer.depth) : 0)) {}

  bool has_memory() const { return floats && integers; }

  // Every thread of a team calls it. `input(row)` gives a row's values.
  template <class Input>
  void run(Input input, float* y) const {
    const FloatRows plain{floats.get(), layer.depth, padded(layer.depth)};
    const FixedRows fixed{integers.get(), floats.get(), layer.depth, padded(layer.depth), groups};
    // In separate passes, narrow rows overlap in the processor. A static schedule gives a thread the same rows in each.
    if (is_fixed()) {
#pragma omp for schedule(static) nowait
      for (long row = 0; row < rows; row++) choose_steps(input(row), fixed.from(row));
#pragma omp for schedule(static)
      for (long row = 0; row < rows; row++) round_row(input(row), fixed.from(row));
    } else {
#pragma omp for schedule(static)
      for (long row = 0; row < rows; row++) std::copy_n(input(row), layer.depth, plain.from(row).values);
    }
    const Output out{layer.affine, layer.affine + layer.columns, y, layer.columns};
    if (layer.type == FLOAT32) multiply_all(rows, plain, (const float*)layer.weights, out);
    if (layer.type == BFLOAT16) multiply_all(rows, plain, (const uint16_t*)layer.weights, out);
    if (layer.type == INT16) multiply_all(rows, fixed, (const int16_t*)layer.weights, out);
    if (layer.type == INT8) multiply_all(rows, fixed, (const int8_t*)layer.weights, out);
  }

 private:
  bool is_fixed() const { return layer.type >= INT16; }

  const Layer layer;
  const long rows, groups;
  const Buffer<float> floats;  // The rows, or else their steps.
  const Buffer<int16_t> integers;
};

// Calls `work(first, count, threads)` for all rows. The threads share a few rows, and split the weights between them.
// Of many rows each takes whole blocks, which then never leave its cache.
template <class Work>
static bool share_out(long rows, long threads, Work work) {
  const long blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  if (blocks < 4 * threads) return work(0, rows, threads);
  bool succeeded = true;
#pragma omp parallel for num_threads(threads) schedule(guided) reduction(&& : succeeded)
  for (long block = 0; block < blocks; block++) {
    succeeded = succeeded && work(block * BLOCK_ROWS, std::min(BLOCK_ROWS, rows - block * BLOCK_ROWS), 1);
  }
  return succeeded;
}

// In place. If it is `gated`, the gates are followed by their values.
static inline void activate(float* inner, long width, bool gated) {
  if (gated) {
#pragma omp simd
    for (long i = 0; i < width; i++) inner[i] = silu(inner[i]) * inner[width + i];
  } else {
#pragma omp simd
    for (long i = 0; i < width; i++) inner[i] = gelu(inner[i]);
  }
}

extern "C" long panel_width() { return PANEL; }

// These two return false if memory ran out.

extern "C" bool product(const float* x, long rows, long steps, long sequence_stride, long step_stride,  //
                        const void* weights, const float* affine, long columns, long depth, long type,  //
                        float* y, long threads) {
  const Source source{x, steps, sequence_stride, step_stride};
  return share_out(rows, threads, [&](long first, long count, long team) {
    const Stage stage({weights, affine, columns, depth, type}, count);
    if (!stage.has_memory()) return false;
#pragma omp parallel num_threads(team)
    stage.run([&](long row) { return source.row(first + row); }, y + first * columns);
    return true;
  });
}

extern "C" bool feed_forward(const float* x, long rows, long steps, long sequence_stride, long step_stride,
                             const void* up_weights, const float* up_affine, long up_columns, long depth, long up_type,
                             const void* weights, const float* affine, long columns, long width, long type,  //
                             bool gated, float* y, long threads) {
  const Source source{x, steps, sequence_stride, step_stride};
  return share_out(rows, threads, [&](long first, long count, long team) {
    const Stage up({up_weights, up_affine, up_columns, depth, up_type}, count);
    const Stage down({weights, affine, columns, width, type}, count);
    const auto inner = allocate<float>(count * up_columns);
    if (!up.has_memory() || !down.has_memory() || !inner) return false;
#pragma omp parallel num_threads(team)
    {
      up.run([&](long row) { return source.row(first + row); }, inner.get());
#pragma omp barrier
#pragma omp for schedule(static) nowait
      for (long row = 0; row < count; row++) activate(&inner[row * up_columns], width, gated);
      down.run([&](long row) { return &inner[row * up_columns]; }, y + first * columns);
    }
    return true;
  });
}
