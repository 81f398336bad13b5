// Converts a checkpoint's weights into panels.

#include "arithmetic.h"

extern "C" long padded_outputs(const Matrix* matrix) { return matrix->columns(); }

extern "C" long packed_bytes(const Matrix* matrix) {
  const long panel = on_vectors(matrix->format, [&](auto tag) { return decltype(tag)::Type::bytes(matrix->depth()); });
  return matrix->columns() * sizeof(float) + matrix->columns() / PANEL * panel;
}

// The weights are [outputs][inputs], in bfloat16 or else float32.
extern "C" bool pack(const Matrix* matrix, const char* weights, long is_bfloat16, long threads) {
  return within_memory([&] {
    const long columns = matrix->columns(), depth = matrix->depth(), inputs = matrix->inputs;
    const auto rows = allocate<float>(threads * depth);
    float* scales = (float*)matrix->packed;
    const auto read = [&](long output, float* row) {
      const long count = output < matrix->outputs ? inputs : 0;
      for (long k = 0; k < count && is_bfloat16; k++) {
        store(row + k, uint32_t(((const uint16_t*)weights)[output * inputs + k]) << 16);
      }
      if (!is_bfloat16 && count) std::copy_n((const float*)weights + output * inputs, count, row);
      std::fill(row + count, row + depth, 0.f);
    };
    on_vectors(matrix->format, [&](auto tag) {
      using Arithmetic = typename decltype(tag)::Type;
      Team::run(threads, [&](Team& team) {
        float* row = &rows[team.index * depth];
        team.share(columns / PANEL, [&](long index) {
          char* panel = (char*)(scales + columns) + index * Arithmetic::bytes(depth);
          for (long column = 0; column < PANEL; column++) {
            read(index * PANEL + column, row);
            scales[index * PANEL + column] = Arithmetic::pack(row, depth, column, panel);
          }
        });
      });
    });
  });
}
