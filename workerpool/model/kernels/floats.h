// Products in float32, of float32 or bfloat16 weights. Nothing is rounded that the checkpoint had not.

#pragma once

#include <algorithm>

#include "tile.h"

struct FloatInputs : OnVectors {
  struct alignas(LINE) Chunk {
    float values[CHUNK];
    char padding[LINE];  // At a power of two, the rows of a tile would compete for one set of the cache.
  };

  static void convert(const float* x, long depth, Chunk& chunk) { std::copy_n(x, depth, chunk.values); }

  // `weights(input, side)` gives half a panel's weights for one input.
  template <int ROWS, long BYTES_AN_INPUT, class Weights>
  static void accumulate(const Chunk* x, long depth, Weights weights, Lookahead ahead, Sums* sums) {
    Sums held[ROWS];
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) held[row][0] = sums[row][0], held[row][1] = sums[row][1];
    for (long first = 0; first < depth; first += 4) {
      ahead.advance<4 * BYTES_AN_INPUT>();
#pragma GCC unroll 4
      for (long k = 0; k < 4; k++) {
        const Floats left = weights(first, k, 0), right = weights(first, k, 1);
#pragma GCC unroll 12
        for (int row = 0; row < ROWS; row++) {
          held[row][0] += x[row].values[first + k] * left;
          held[row][1] += x[row].values[first + k] * right;
        }
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) sums[row][0] = held[row][0], sums[row][1] = held[row][1];
  }
};

// A panel is [depth][PANEL].
struct Float32 : FloatInputs {
  static constexpr long bytes(long depth) { return 4 * PANEL * depth; }

  static float pack(const float* weights, long depth, long column, char* panel) {
    for (long k = 0; k < depth; k++) store(panel + bytes(k) + 4 * column, weights[k]);
    return 1;
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    const auto weights = [w](long first, long k, int side) {
      return load<Floats>(w + bytes(first + k) + side * 4 * LANES);
    };
    accumulate<ROWS, bytes(1)>(x, depth, weights, ahead, sums);
  }
};

// A panel is [depth / 2][PANEL][2], as AMX wants it. A bfloat16 is the top half of a float32.
struct Bfloat16 : FloatInputs {
  static constexpr long bytes(long depth) { return 2 * PANEL * depth; }

  static uint16_t nearest(float value) {
    const uint32_t bits = load<uint32_t>(&value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  static float pack(const float* weights, long depth, long column, char* panel) {
    for (long k = 0; k < depth; k += 2) {
      store<uint32_t>(panel + bytes(k) + 4 * column, nearest(weights[k]) | uint32_t(nearest(weights[k + 1])) << 16);
    }
    return 1;
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    const auto weights = [w](long first, long k, int side) {
      const Words pairs = load<Words>(w + bytes(first + k / 2 * 2) + side * 4 * LANES);
      return (Floats)(k % 2 ? pairs & 0xffff0000u : pairs << 16);
    };
    accumulate<ROWS, bytes(1)>(x, depth, weights, ahead, sums);
  }
};
