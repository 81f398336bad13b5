// Products of 8-bit weights and 8-bit inputs, with a step for each short run of both: `--quantize w8a8`.
//
// x86 multiplies unsigned bytes by signed ones. So weights are stored plus 128, and each sum starts from an offset that
// takes that out again.
//
// Without VNNI, products are added in 16 bits, since widening each would leave them no faster than 16-bit ones. A sum
// takes a quarter of a group, and the steps are chosen so that by Cauchy-Schwarz it fits. On the way it may wrap
// around.

#pragma once

#include <algorithm>

#include "rotation.h"
#include "tile.h"

#if X86 && !defined(__AVX512VNNI__)
constexpr bool NARROW_SUMS = true;
#else
constexpr bool NARROW_SUMS = false;
#endif

// Adds the products of the four bytes in each lane. Narrow sums keep the first two apart from the last two.
static inline void add_quads(Integers (&sums)[2], Integers left, Integers right, Integers inputs) {
#if X86 && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums[0]) : "v"(left), "v"(inputs));
  asm("vpdpbusd %2, %1, %0" : "+v"(sums[1]) : "v"(right), "v"(inputs));
#elif X86
  Integers products;
  asm("vpmaddubsw %3, %4, %2; vpmaddubsw %3, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
      : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(inputs)
      : "v"(left), "v"(right));
#else
  for (int bit = 0; bit < 32; bit += 8) {
    const Integers input = (Integers)((Words)inputs << (24 - bit)) >> 24;
    sums[0] += (left >> bit & 255) * input, sums[1] += (right >> bit & 255) * input;
  }
#endif
}

static inline Floats as_floats(Integers sum) {
#if X86 && !defined(__AVX512VNNI__)
  asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "vm"(Integers{} + 0x10001));
#endif
  return __builtin_convertvector(sum, Floats);
}

// For each run, a panel has [RUN / 4][PANEL][4] bytes, and then [LANES][2 sides] steps in bfloat16.
struct Rotated : OnVectors {
  static constexpr long DEPTH_MULTIPLE = GROUP;
  static constexpr long RUN = NARROW_SUMS ? GROUP / 2 : GROUP, RUNS = GROUP / RUN;  // A run is added up as integers.
  // The greatest Euclidean length of the 16 values in a narrow sum, in steps. Rounding adds up to 2, and
  // (160 + 2) * (200 + 2) < 2^15. A lone outlier becomes 16 equal values, which a multiple of 4 rounds exactly.
  static constexpr int INPUT_LENGTH = NARROW_SUMS ? 160 : 0, WEIGHT_LENGTH = NARROW_SUMS ? 200 : 0;

  struct alignas(LINE) Chunk {
    int8_t values[CHUNK];
    float steps[CHUNK / RUN];
    int32_t offsets[CHUNK / RUN];
  };

  static constexpr long bytes(long depth) { return depth / RUN * PANEL * (RUN + 2); }

  // In three passes, so that the groups overlap in the processor.
  static void convert(const float* x, long depth, Chunk& chunk) {
    RotatedGroup groups[CHUNK / GROUP];
    float all_steps[CHUNK / GROUP][2];
    for (long i = 0; i < depth / GROUP; i++) groups[i].rotate(x + i * GROUP);
    // vpmaddubsw saturates unless a pair of inputs times 255 fits in 16 bits.
    for (long i = 0; i < depth / GROUP; i++)
      groups[i].choose_steps<!NARROW_SUMS, NARROW_SUMS, INPUT_LENGTH>(all_steps[i]);
    for (long first = 0; first < depth; first += GROUP) {
      const auto& steps = all_steps[first / GROUP];
      int32_t totals[4];
      groups[first / GROUP].round<true>(steps, chunk.values + first, totals);
      std::copy_n(steps, RUNS, chunk.steps + first / RUN);
      if (NARROW_SUMS) {
        uint16_t offsets[4];
        for (int quarter = 0; quarter < 4; quarter++) offsets[quarter] = -128u * totals[quarter];
        std::memcpy(chunk.offsets + first / RUN, offsets, sizeof offsets);
      } else {
        chunk.offsets[first / RUN] = -128u * totals[0] - 128u * totals[1] - 128u * totals[2] - 128u * totals[3];
      }
    }
  }

  static float pack(const float* weights, long depth, long column, char* panel) {
    for (long first = 0; first < depth; first += GROUP) {
      RotatedGroup rotated;
      rotated.rotate(weights + first);
      float steps[2];
      int32_t quads[GROUP / 4], totals[4];
      rotated.choose_steps<!NARROW_SUMS, false, WEIGHT_LENGTH>(steps);
      if (!std::isfinite(steps[0])) return steps[0];
      for (float& step : steps) store(&step, (load<uint32_t>(&step) + 0xffff) & 0xffff0000u);  // The next bfloat16 up.
      rotated.round<false>(steps, quads, totals);
      for (long run = 0; run < RUNS; run++, panel += bytes(RUN)) {
        for (long quad = 0; quad < RUN / 4; quad++)
          store(panel + 4 * (quad * PANEL + column), quads[run * RUN / 4 + quad]);
        store<uint16_t>(panel + PANEL * RUN + 4 * (column % LANES) + 2 * (column / LANES),
                        load<uint32_t>(steps + run) >> 16);
      }
    }
    return 1;
  }

  // Scales one row's integer sums by the steps of its inputs and of the weights at `w`, and adds them.
  static void add_run(const Integers (&exact)[2], float step, const char* w, Sums& sums) {
    const Words steps = load<Words>(w + PANEL * RUN);
    sums[0] += as_floats(exact[0]) * (Floats)(steps << 16) * step;
    sums[1] += as_floats(exact[1]) * (Floats)(steps & 0xffff0000u) * step;
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    for (long run = 0; run < depth / RUN; run++, w += bytes(RUN)) {
      Integers exact[ROWS][2];
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) exact[row][0] = exact[row][1] = broadcast(x[row].offsets + run);
#pragma GCC unroll 16
      for (long k = 0; k < RUN; k += 4) {
        if (k % 16 == 0) ahead.advance<16 * PANEL>();
        const Integers left = load<Integers>(w + k * PANEL), right = load<Integers>(w + (k + 2) * PANEL);
#pragma GCC unroll 12
        for (int row = 0; row < ROWS; row++)
          add_quads(exact[row], left, right, broadcast(x[row].values + run * RUN + k));
      }
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) add_run(exact[row], x[row].steps[run], w, sums[row]);
    }
    ahead.advance<bytes(CHUNK) - CHUNK * PANEL>();  // For the steps.
  }
};
