#include "layers.h"

#include "functions.h"
#include "product.h"

Linear::Linear(Layer layer, long rows)
    : layer(layer),
      rows(rows),
      groups((layer.depth + GROUP - 1) / GROUP),
      floats(allocate<float>(rows * (is_fixed() ? groups : padded(layer.depth)))),
      integers(allocate<int16_t>(is_fixed() ? rows * padded(layer.depth) : 0)) {}

void Linear::run(Source x, long first, float* y) const {
  const FloatRows plain{floats.get(), layer.depth, padded(layer.depth)};
  const FixedRows fixed{integers.get(), floats.get(), layer.depth, padded(layer.depth), groups};
  // In separate passes, narrow rows overlap in the processor. A static schedule gives a thread the same rows in each.
  if (is_fixed()) {
#pragma omp for schedule(static) nowait
    for (long row = 0; row < rows; row++) choose_steps(x.row(first + row), fixed.from(row));
#pragma omp for schedule(static)
    for (long row = 0; row < rows; row++) round_row(x.row(first + row), fixed.from(row));
  } else {
#pragma omp for schedule(static)
    for (long row = 0; row < rows; row++) std::copy_n(x.row(first + row), layer.depth, plain.from(row).values);
  }
  const Output out{layer.affine, layer.affine + layer.columns, y, layer.columns};
  if (layer.type == FLOAT32) multiply_all(rows, plain, (const float*)layer.weights, out);
  if (layer.type == BFLOAT16) multiply_all(rows, plain, (const uint16_t*)layer.weights, out);
  if (layer.type == INT16) multiply_all(rows, fixed, (const int16_t*)layer.weights, out);
  if (layer.type == INT8) multiply_all(rows, fixed, (const int8_t*)layer.weights, out);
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

void FeedForward::run(Source x, long first, float* y) const {
  up.run(x, first, inner.get());
#pragma omp barrier
#pragma omp for schedule(static) nowait
  for (long row = 0; row < up.rows; row++) activate(&inner[row * up.layer.columns], down.layer.depth, gated);
  down.run(Source::rows(inner.get(), up.layer.columns), 0, y);
}

extern "C" long panel_width() { return PANEL; }

// These two return false if memory ran out.

extern "C" bool product(const float* x, long rows, long steps, long sequence_stride, long step_stride,  //
                        const void* weights, const float* affine, long columns, long depth, long type,  //
                        float* y, long threads) {
  return share_out(rows, threads, [&](long first, long count, long team) {
    const Linear linear({weights, affine, columns, depth, type}, count);
    if (!linear.has_memory()) return false;
#pragma omp parallel num_threads(team)
    linear.run({x, steps, sequence_stride, step_stride}, first, y + first * columns);
    return true;
  });
}

extern "C" bool feed_forward(const float* x, long rows, long steps, long sequence_stride, long step_stride,
                             const void* up_weights, const float* up_affine, long up_columns, long depth, long up_type,
                             const void* weights, const float* affine, long columns, long width, long type,  //
                             bool gated, float* y, long threads) {
  const Layer up{up_weights, up_affine, up_columns, depth, up_type}, down{weights, affine, columns, width, type};
  return share_out(rows, threads, [&](long first, long count, long team) {
    const FeedForward pair(up, down, gated, count);
    if (!pair.has_memory()) return false;
#pragma omp parallel num_threads(team)
    pair.run({x, steps, sequence_stride, step_stride}, first, y + first * columns);
    return true;
  });
}
