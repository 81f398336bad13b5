// y = x @ w.T + bias, with x and y in float32 and the weights in any format.
//
// Every output is summed in one fixed order, so a row's result depends neither on its batch nor on the threads.
// The one exception is bfloat16 on AMX, which takes over from some number of rows.

#pragma once

#include <algorithm>
#include <vector>

#include "team.h"
#include "vectors.h"

constexpr long BLOCK_ROWS = 96;  // Rows that share one pass over the weights.

enum Format { FLOAT32, BFLOAT16, INT16, INT8, ROTATED_INT8, BFLOAT16_FOR_AMX };  // As Panels in matrix.py.

struct Matrix {
  char* packed;       // A scale for each column, and then the panels.
  const float* bias;  // [columns]
  long format, outputs, inputs;

  long columns() const;  // The outputs, padded to whole panels.
  long depth() const;    // The inputs, padded.
};

// The memory in which one team makes its products, one after another.
class Workspace {
 public:
  // For up to `rows` rows of any of these matrices.
  Workspace(const std::vector<const Matrix*>& matrices, long rows, long threads);

  // Every thread of the team calls it. `fill(row, x)` writes one row's inputs, and may read the last product's result.
  template <class Fill>
  Rows multiply(Team& team, const Matrix& matrix, long rows, Fill fill) const {
    const long depth = matrix.depth(), at_once = std::max(1L, STAGED / depth);
    const Rows x{&staged[team.index * staged_size], depth};
    team.share(ceil_div(rows, at_once), [&](long item) {
      const long first = item * at_once, count = std::min(at_once, rows - first);
      for (long row = 0; row < count; row++) {
        fill(first + row, x[row]);
        std::fill(x[row] + matrix.inputs, x[row + 1], 0.f);
      }
      convert(matrix, rows, first, count, x);
    });
    return multiply_converted(team, matrix, rows);
  }

 private:
  static constexpr long STAGED = 1024;  // Inputs that are filled at once, so that narrow rows overlap in the processor.

  void convert(const Matrix& matrix, long rows, long first, long count, Rows x) const;
  Rows multiply_converted(Team& team, const Matrix& matrix, long rows) const;

  long staged_size = STAGED;
  Buffer<float> staged, result;
  Buffer<char> converted;  // [chunks][rows] of an arithmetic's Chunk
};
