// y = (x @ w.T) * scale + bias, with x and y in float32.
//
// Weights stay narrow in memory, in panels of PANEL columns that each thread reads front to back.
// Float32 and bfloat16 weights are multiplied in float32. Int16 and int8 weights are multiplied by x in 16-bit fixed
// point, which x86 does twice as fast. Every output is summed in one fixed order, so a row's result does not depend
// on its batch.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "layers.h"
#include "vectors.h"

constexpr long PANEL = 2 * LANES;
#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int TILE_ROWS = 12;  // Two sums a row must fit in the registers: 32 here,
#else
constexpr int TILE_ROWS = 6;  // and 16 here.
#endif
constexpr long SLICE_BYTES = 4096;  // Of each row, so that a block and two panels fit in the second-level cache.
// In fixed point, each GROUP of inputs is scaled to this Euclidean length, and no group of weights is longer.
// By Cauchy-Schwarz their product then fits in 32 bits, whatever the values.
constexpr long GROUP = 256;
constexpr float LENGTH = 32767;

// Each lookahead asks for weights before they are needed, a little with each input.

// For a few rows, where memory is the limit. A processor also fetches ahead by itself within each page, so asking for
// the lines of several pages in turn keeps more reads in flight.
struct PagesInTurn {
  static constexpr uintptr_t PAGE = 4096, PAGES = 8, SPAN = PAGES * PAGE;
  uintptr_t address;

  template <class Weight>
  void advance(long inputs) {
    const long bytes = inputs * PANEL * sizeof(Weight), lines = (bytes + LINE - 1) / LINE;
    for (long each = 0; each < lines; each++, address += bytes / lines) {
      const uintptr_t within = address % SPAN, line = within / LINE;
      __builtin_prefetch((const char*)(address - within + SPAN + line % PAGES * PAGE + line / PAGES * LINE), 0, 3);
    }
  }
};

// For many rows, where that arithmetic would slow the products.
struct InOrder {
  const char* address;
  long stride;

  template <class Weight>
  void advance(long inputs) {
    const long lines = (inputs * PANEL * sizeof(Weight) + LINE - 1) / LINE;
    for (long line = 0; line < lines; line++) {
      __builtin_prefetch(address, 0, 2);
      address += inputs * stride / lines;
    }
  }
};

// Rows of x lie this far apart. At a power of two, all those of a tile would compete for one set of the cache.
static inline long padded(long depth) { return depth % 256 ? depth : depth + 32; }

struct FloatRows {
  float* values;  // [rows][stride]
  long depth, stride;

  FloatRows from(long row) const { return {values + row * stride, depth, stride}; }
  FloatRows slice(long first, long end) const { return {values + first, end - first, stride}; }
};

struct FixedRows {
  int16_t* values;  // [rows][stride]
  float* steps;     // [rows][groups]: what one unit is worth
  long depth, stride, groups;

  FixedRows from(long row) const { return {values + row * stride, steps + row * groups, depth, stride, groups}; }
  FixedRows slice(long first, long end) const {
    return {values + first, steps + first / GROUP, end - first, stride, groups};
  }
};

static inline void widen(const float* w, Floats& left, Floats& right) {
  left = *(const Floats*)w;
  right = *(const Floats*)(w + LANES);
}

// A bfloat16 is the top half of a float32. Each word holds a left column and a right one.
static inline void widen(const uint16_t* w, Floats& left, Floats& right) {
  const Words pairs = *(const Words*)w;
  left = (Floats)(pairs << 16);
  right = (Floats)(pairs & 0xffff0000u);
}

// Weights are [depth][PANEL].
template <int ROWS, class Weight, class Lookahead>
static inline void multiply(FloatRows x, const Weight* w, Lookahead ahead, Floats (&sums)[ROWS][2]) {
#pragma GCC unroll 4
  for (long k = 0; k < x.depth; k++, w += PANEL) {
    ahead.template advance<Weight>(1);
    Floats left, right;
    widen(w, left, right);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      sums[row][0] += x.from(row).values[k] * left;
      sums[row][1] += x.from(row).values[k] * right;
    }
  }
}

// Spelt lane by lane, which compilers turn into one load.
template <class Weight, int... LANE>
static inline Pairs load(const Weight* w, std::integer_sequence<int, LANE...>) {
  return Pairs{w[LANE]...};
}

// sum += a[0] * b[0] + a[1] * b[1], in each 32-bit lane.
static inline void add_products(Integers& sum, Pairs a, Pairs b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
  Integers products;  // Given the intrinsic, GCC puts off the additions and runs out of registers.
  asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif LANES == 4 && defined(__aarch64__)
  const int16x8_t x = (int16x8_t)a, w = (int16x8_t)b;
  sum += (Integers)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(w)), vmull_high_s16(x, w));
#else
  const auto low = [](Pairs pairs) { return (Integers)((Words)pairs << 16) >> 16; };
  sum += low(a) * low(b) + ((Integers)a >> 16) * ((Integers)b >> 16);
#endif
}

// Weights are [depth / 2][PANEL][2].
template <int ROWS, class Weight, class Lookahead>
static inline void multiply(FixedRows x, const Weight* w, Lookahead ahead, Floats (&sums)[ROWS][2]) {
  constexpr auto lanes = std::make_integer_sequence<int, 2 * LANES>();
  for (long group = 0; group * GROUP < x.depth; group++) {
    Integers exact[ROWS][2] = {};
    const long end = std::min(x.depth, (group + 1) * GROUP);
#pragma GCC unroll 4
    for (long k = group * GROUP; k < end; k += 2, w += 2 * PANEL) {
      ahead.template advance<Weight>(2);
      const Pairs left = load(w, lanes), right = load(w + PANEL, lanes);
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) {
        int32_t pair;
        std::memcpy(&pair, x.from(row).values + k, sizeof pair);
        const Pairs inputs = (Pairs)(Integers{} + pair);
        add_products(exact[row][0], inputs, left);
        add_products(exact[row][1], inputs, right);
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      sums[row][0] += x.steps[row * x.groups + group] * __builtin_convertvector(exact[row][0], Floats);
      sums[row][1] += x.steps[row * x.groups + group] * __builtin_convertvector(exact[row][1], Floats);
    }
  }
}

// A NaN or an infinity makes its group's step one too, and so its row's outputs.
static inline void choose_steps(const float* x, FixedRows row) {
  for (long first = 0; first < row.depth; first += GROUP) {
    const float squares = dot(x + first, x + first, std::min(GROUP, row.depth - first));
    row.steps[first / GROUP] = std::sqrt(squares + 1e-30f) * (1 / LENGTH);
  }
}

static inline void round_row(const float* x, FixedRows row) {
  for (long first = 0; first < row.depth; first += GROUP) {
    const long end = std::min(row.depth, first + GROUP);
    const float gain = 1 / row.steps[first / GROUP];
#pragma omp simd
    for (long k = first; k < end; k++) row.values[k] = (int16_t)(int32_t)std::rint(x[k] * gain);
  }
}

struct Output {
  const float *scale, *bias;  // [columns]
  float* y;                   // [rows][columns]
  long columns;

  Output from(long row, long column) const {
    return {scale + column, bias + column, y + row * columns + column, columns};
  }
};

// Between slices of the depth, y holds the sums so far.
struct Slice {
  bool is_first, is_last;
};

template <int ROWS, class Rows, class Weight, class Lookahead>
static void tile(long rows, Rows x, const Weight* w, Lookahead ahead, Output out, Slice slice) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return tile<ROWS - 1>(rows, x, w, ahead, out, slice);
  }
  Floats sums[ROWS][2] = {};
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    if (!slice.is_first) widen(out.from(row, 0).y, sums[row][0], sums[row][1]);
  }
  multiply(x, w, ahead, sums);
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    for (int side = 0; side < 2; side++) {
      const Output at = out.from(row, side * LANES);
      *(Floats*)at.y = slice.is_last ? sums[row][side] * vector(at.scale) + vector(at.bias) : sums[row][side];
    }
  }
}

// `next` is what this thread will probably read after w.
template <class Rows, class Weight>
static void multiply_panel(long rows, Rows x, const Weight* w, const Weight* next, Output out, Slice slice) {
  if (rows <= TILE_ROWS) return tile<TILE_ROWS>(rows, x, w, PagesInTurn{(uintptr_t)w}, out, slice);
  const long tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, bytes = PANEL * x.depth * sizeof(Weight);
  for (long i = 0, row = 0; i < tiles; i++) {
    const long size = rows / tiles + (i < rows % tiles);  // Even, since a thin tile leaves the multipliers idle.
    // The tiles each fetch a share of the next panel, so that memory is busy while all of them multiply.
    const InOrder ahead{(const char*)next + i * bytes / tiles, (bytes / x.depth + tiles - 1) / tiles};
    tile<TILE_ROWS>(size, x.from(row), w, ahead, out.from(row, 0), slice);
    row += size;
  }
}

// Every thread of a team calls it.
template <class Rows, class Weight>
static void multiply_all(long rows, Rows x, const Weight* w, Output out) {
  const long blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, groups = (x.depth + GROUP - 1) / GROUP;
  const long slices = rows > TILE_ROWS ? (x.depth * sizeof *x.values + SLICE_BYTES - 1) / SLICE_BYTES : 1;
  for (long slice = 0; slice < slices; slice++) {
    const long first = slice * groups / slices * GROUP, end = std::min(x.depth, (slice + 1) * groups / slices * GROUP);
    if (slice) {
#pragma omp barrier
    }
    // Guided, since cores that share a machine do not keep pace with each other.
#pragma omp for collapse(2) schedule(guided) nowait
    for (long block = 0; block < blocks; block++) {
      for (long column = 0; column < out.columns; column += PANEL) {
        const long row = block * rows / blocks, count = (block + 1) * rows / blocks - row;
        const Weight* panel = w + column * x.depth + first * PANEL;
        multiply_panel(count, x.from(row).slice(first, end), panel, panel + PANEL * x.depth, out.from(row, column),
                       {slice == 0, slice == slices - 1});
      }
    }
  }
}
