// What each row's adapter adds to a product, as LowRank in low_rank.py defines it. It is float32 for every format.
//
// A row reads only its own adapter's weights, so an adapter that is not in the batch costs nothing.

#pragma once

#include "product.h"

// The ranks of one adapter in one of the layers that a product fuses, and that layer's outputs.
struct Update {
  long first_rank, end_rank, first_output, end_output;
};

struct LowRank {
  const float* down;      // [ranks][inputs]
  const float* up;        // [ranks][outputs]
  const Update* updates;  // [adapters][parts]. Adapter 0 is the base model, whose updates are empty.
  long ranks, parts;      // Both are 0 if no adapter changes this product.
};

// Makes a pass's products, each with its rows' adapters.
class Adapting {
 public:
  // `adapters` is [rows], or null if all rows are the base model's.
  Adapting(const int64_t* adapters, long rows, long most_ranks)
      : adapters(adapters),
        rows(rows),
        is_needed(adapters && std::any_of(adapters, adapters + rows, [](int64_t adapter) { return adapter; })),
        narrow_values(allocate<float>(is_needed ? rows * most_ranks : 0)) {}

  // As Workspace::multiply.
  template <class Fill>
  Rows multiply(Team& team, const Workspace& workspace, const Matrix& matrix, const LowRank& low_rank,
                Fill fill) const {
    const bool adapts = is_needed && low_rank.parts;
    const Rows y = workspace.multiply(team, matrix, rows, [&](long row, float* input) {
      fill(row, input);
      if (adapts) narrow(low_rank, row, input, matrix.inputs);
    });
    if (adapts) {
      team.share(ceil_div(matrix.outputs, COLUMNS), [&](long item) {
        for (long row = 0; row < rows; row++) widen(low_rank, row, item * COLUMNS, matrix.outputs, y[row]);
      });
    }
    return y;
  }

 private:
  static constexpr long COLUMNS = 256;  // Outputs whose weights stay in the cache while every row takes them.
  static constexpr long VECTORS = 8;    // Of sums that are kept in registers.

  void narrow(const LowRank& low_rank, long row, const float* x, long inputs) const {
    float* values = &narrow_values[row * low_rank.ranks];
    for (long part = 0; part < low_rank.parts; part++) {
      const Update& update = low_rank.updates[adapters[row] * low_rank.parts + part];
      for (long rank = update.first_rank; rank < update.end_rank; rank++) {
        values[rank] = dot(low_rank.down + rank * inputs, x, inputs);
      }
    }
  }

  // Adds to the COLUMNS outputs from `first`.
  void widen(const LowRank& low_rank, long row, long first, long outputs, float* y) const {
    const float* values = &narrow_values[row * low_rank.ranks];
    for (long part = 0; part < low_rank.parts; part++) {
      const Update& update = low_rank.updates[adapters[row] * low_rank.parts + part];
      const long end = std::min(first + COLUMNS, update.end_output);
      long column = std::max(first, update.first_output);
      for (; column + VECTORS * LANES <= end; column += VECTORS * LANES) {
        Floats sums[VECTORS] = {};
        for (long rank = update.first_rank; rank < update.end_rank; rank++) {
          const float* weights = low_rank.up + rank * outputs + column;
          for (long i = 0; i < VECTORS; i++) sums[i] += values[rank] * load<Floats>(weights + i * LANES);
        }
        for (long i = 0; i < VECTORS; i++) {
          store<Floats>(y + column + i * LANES, load<Floats>(y + column + i * LANES) + sums[i]);
        }
      }
      for (long rank = update.first_rank; rank < update.end_rank; rank++) {
        for (long i = column; i < end; i++) y[i] += values[rank] * low_rank.up[rank * outputs + i];
      }
    }
  }

  const int64_t* const adapters;
  const long rows;
  const bool is_needed;
  const Buffer<float> narrow_values;  // [rows][ranks]: each row's inputs times its adapter's `down`.
};
