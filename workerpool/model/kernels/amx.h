// Products on Intel's matrix units, for many rows. They read the same panels as the vector kernels.
//
// Registers 0 and 1 hold the sums of the first 16 rows, and 2 and 3 those of the next. 4 and 5 hold those rows' inputs,
// and 6 and 7 the two sides of the panel.

#pragma once

#include "amx_instructions.h"
#include "floats.h"
#include "rotated.h"

static_assert(LANES == 16 && !NARROW_SUMS);

// Its threads hold one of these while they multiply. Rows past a tile's last are multiplied too, and ignored.
struct OnAmx {
  static constexpr long ROWS_AT_A_TIME = 16, SIDE = 64;  // The second is in bytes.
  static constexpr int TILE_ROWS = 32;

  OnAmx() { amx::configure(); }
  ~OnAmx() { amx::release(); }

  template <int ROWS>
  static void store_sums(char* sums) {
    amx::store<0>(sums, 2 * SIDE), amx::store<1>(sums + SIDE, 2 * SIDE);
    if (ROWS > 16) amx::store<2>(sums + 32 * SIDE, 2 * SIDE), amx::store<3>(sums + 33 * SIDE, 2 * SIDE);
  }
};

// Inputs are rounded to bfloat16, as on a GPU.
struct Bfloat16OnAmx : OnAmx {
  static constexpr long DEPTH_MULTIPLE = Bfloat16::DEPTH_MULTIPLE;

  struct alignas(LINE) Chunk {
    uint16_t values[CHUNK];
    char padding[LINE];
  };

  static constexpr long bytes(long depth) { return Bfloat16::bytes(depth); }

  static void convert(const float* x, long depth, Chunk& chunk) {
#pragma omp simd
    for (long k = 0; k < depth; k++) chunk.values[k] = Bfloat16::nearest(x[k]);
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    amx::load<0>(&sums[0][0], sizeof(Sums)), amx::load<1>(&sums[0][1], sizeof(Sums));
    if (ROWS > 16) amx::load<2>(&sums[16][0], sizeof(Sums)), amx::load<3>(&sums[16][1], sizeof(Sums));
    for (long k = 0; k < depth; k += 32, w += bytes(32)) {
      amx::load<6>(w, 2 * SIDE), amx::load<7>(w + SIDE, 2 * SIDE);
      amx::load<4>(x[0].values + k, sizeof(Chunk));
      amx::add_pairs<0, 4, 6>(), amx::add_pairs<1, 4, 7>();
      if (ROWS > 16) {
        amx::load<5>(x[16].values + k, sizeof(Chunk));
        amx::add_pairs<2, 5, 6>(), amx::add_pairs<3, 5, 7>();
      }
      ahead.advance<bytes(32)>();
    }
    store_sums<ROWS>((char*)sums);
  }
};

// The integers are exact, so it gives the same bits as the vector kernel.
struct RotatedOnAmx : OnAmx {
  static constexpr long DEPTH_MULTIPLE = Rotated::DEPTH_MULTIPLE;
  using Chunk = Rotated::Chunk;

  static constexpr long bytes(long depth) { return Rotated::bytes(depth); }
  static void convert(const float* x, long depth, Chunk& chunk) { Rotated::convert(x, depth, chunk); }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    for (long group = 0; group < depth / GROUP; group++, w += bytes(GROUP)) {
      amx::load<6>(w, 2 * SIDE), amx::load<7>(w + SIDE, 2 * SIDE);
      amx::load<4>(x[0].values + group * GROUP, sizeof(Chunk));
      amx::zero<0>(), amx::zero<1>(), amx::add_quads<0, 4, 6>(), amx::add_quads<1, 4, 7>();
      if (ROWS > 16) {
        amx::load<5>(x[16].values + group * GROUP, sizeof(Chunk));
        amx::zero<2>(), amx::zero<3>(), amx::add_quads<2, 5, 6>(), amx::add_quads<3, 5, 7>();
      }
      ahead.advance<bytes(GROUP)>();
      alignas(LINE) Words exact[ROWS][2];
      store_sums<ROWS>((char*)exact);
      for (int row = 0; row < ROWS; row++) {
        const Words offset = (Words)broadcast(&x[row].offsets[group]);
        const Integers both[2] = {(Integers)(exact[row][0] + offset), (Integers)(exact[row][1] + offset)};
        Rotated::add_run(both, x[row].steps[group], w, sums[row]);
      }
    }
  }
};
