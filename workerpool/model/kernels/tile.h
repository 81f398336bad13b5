// What all kinds of arithmetic have in common.
//
// Weights lie in panels of PANEL outputs, which a thread reads front to back. A product goes through a panel one chunk
// of inputs at a time, and through a chunk one tile of rows at a time, with the tile's sums in registers. So a chunk
// comes from memory once, and is then in the first-level cache for all the other rows.
//
// An arithmetic is a class with:
//   Chunk      one row's chunk of inputs, in the form that it multiplies
//   bytes      the size of a panel's weights for so many inputs
//   pack       writes one output's weights into its panel, and returns that output's scale
//   convert    makes a Chunk from floats
//   multiply   adds the products of a tile's chunks to its sums

#pragma once

#include "vectors.h"

constexpr long PANEL = 2 * LANES;
constexpr long CHUNK = 256;

typedef Floats Sums[2];  // Of one row, for a panel.

// The defaults of an arithmetic.
struct OnVectors {
  static constexpr long DEPTH_MULTIPLE = 32;  // Rows and weights are padded to it with zeros.
  static constexpr long ROWS_AT_A_TIME = 1;
#if LANES == 16 || defined(__aarch64__)
  static constexpr int TILE_ROWS = 12;  // A tile's sums must fit in the registers: 32 here,
#else
  static constexpr int TILE_ROWS = 6;  // and 16 here.
#endif
};

// Asks for weights before they are needed, a little with each input, so that reading overlaps with multiplying.
// A processor also fetches ahead by itself within each page, so reading several pages at once keeps more in flight.
struct Lookahead {
  static constexpr long STREAMS = 4, BYTES = STREAMS * LINE;

  uintptr_t position;  // Where it would be, were it to read in order.
  uintptr_t gap;       // Between the streams: a power of two. At one line, it does read in order.
  long pace;           // BYTES, divided among the tiles that share a chunk.

  // For so many bytes of weights that were multiplied.
  template <long USED>
  void advance() {
    constexpr long times = ceil_div(USED, BYTES);
#pragma GCC unroll 8
    for (long time = 0; time < times; time++) {
      // Memory is taken in spans of STREAMS gaps. A position some way through its span stands for the same way
      // through each of the gaps.
      const uintptr_t within = position & (STREAMS * gap - 1), first = position - within + within / STREAMS;
#pragma GCC unroll 4
      for (long stream = 0; stream < STREAMS; stream++) __builtin_prefetch((const char*)(first + stream * gap), 0, 2);
      position += pace * USED / (times * BYTES);
    }
  }
};
