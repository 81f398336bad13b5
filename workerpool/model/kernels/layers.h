// A linear layer, and a feed-forward pair of them whose inner values stay in the processor's cache.

#pragma once

#include <algorithm>

#include "vectors.h"

constexpr long BLOCK_ROWS = 96;  // Rows that share one pass over the weights.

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

  static Source rows(const float* values, long stride) { return {values, 1, stride, 0}; }

  const float* row(long index) const {
    if (steps == 1) return values + index * sequence_stride;  // Dividing takes as long as the work on a narrow row.
    return values + index / steps * sequence_stride + index % steps * step_stride;
  }
};

// A layer for so many rows, with a buffer for its input in the form that it multiplies.
class Linear {
 public:
  Linear(Layer layer, long rows);

  bool has_memory() const { return floats && integers; }

  // Every thread of a team calls it, for the rows from `first`. y is [rows][columns], and is whole after a barrier.
  void run(Source x, long first, float* y) const;

  const Layer layer;
  const long rows;

 private:
  bool is_fixed() const { return layer.type >= INT16; }

  const long groups;
  const Buffer<float> floats;  // The rows, or else their steps.
  const Buffer<int16_t> integers;
};

class FeedForward {
 public:
  FeedForward(Layer up, Layer down, bool gated, long rows)
      : up(up, rows), down(down, rows), gated(gated), inner(allocate<float>(rows * up.columns)) {}

  bool has_memory() const { return up.has_memory() && down.has_memory() && inner; }

  // As Linear's.
  void run(Source x, long first, float* y) const;

 private:
  const Linear up, down;
  const bool gated;
  const Buffer<float> inner;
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
