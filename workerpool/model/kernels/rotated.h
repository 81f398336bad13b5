// Products of 8-bit weights and 8-bit inputs, with a step for each group of both: `--quantize w8a8`.
//
// x86 multiplies unsigned bytes by signed ones. So weights are stored plus 128, and each sum starts from an offset that
// takes that out again.
//
// Without VNNI, products are added in 16 bits, since widening each would leave them no faster than 16-bit ones. A sum
// takes a quarter of a group, and the steps are chosen so that by Cauchy-Schwarz it fits. On the way it may wrap around.

#pragma once

#include "fixed.h"
#include "rotation.h"
#include "tile.h"

#if X86 && !defined(__AVX512VNNI__)
constexpr bool NARROW_SUMS = true;
#else
constexpr bool NARROW_SUMS = false;
#endif

// sum += the products of the four bytes in each lane. Narrow sums keep the first two apart from the last two.
static inline void add_quads(Integers& sum, Integers weights, Integers inputs) {
#if X86 && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#elif X86
  Integers products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(inputs));
#else
  for (int bit = 0; bit < 32; bit += 8) sum += (weights >> bit & 255) * ((Integers)((Words)inputs << (24 - bit)) >> 24);
#endif
}

static inline Floats as_floats(Integers sum) {
#if X86 && !defined(__AVX512VNNI__)
  asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "vm"(Integers{} + 0x10001));
#endif
  return __builtin_convertvector(sum, Floats);
}

// For each group, a panel has [16 quads][PANEL][4] bytes, and then [LANES][2 sides] steps in bfloat16.
struct Rotated : OnVectors {
  static constexpr long DEPTH_MULTIPLE = GROUP;
  static constexpr long RUN = NARROW_SUMS ? GROUP / 2 : GROUP;  // Inputs that are added up as integers.
  // Of a quarter, in steps. Rounding adds up to 2 to each, and their product must stay under 2^15.
  static constexpr int INPUT_LENGTH = NARROW_SUMS ? 150 : 0, WEIGHT_LENGTH = NARROW_SUMS ? 213 : 0;

  struct alignas(LINE) Chunk {
    int8_t values[CHUNK];
    float steps[CHUNK / GROUP];
    int32_t offsets[CHUNK / RUN];
  };

  static constexpr long bytes(long depth) { return depth / GROUP * PANEL * (GROUP + 2); }

  static void convert(const float* x, long depth, Chunk& chunk) {
    for (long group = 0; group < depth / GROUP; group++) {
      const RotatedGroup rotated(x + group * GROUP);
      // vpmaddubsw saturates unless a pair of inputs times 255 fits in 16 bits.
      const float step = chunk.steps[group] = rotated.step<NARROW_SUMS, INPUT_LENGTH>();
      int32_t totals[4];
      rotated.round<true>(step, chunk.values + group * GROUP, totals);
      if (NARROW_SUMS) {
        uint16_t offsets[4];
        for (int quarter = 0; quarter < 4; quarter++) offsets[quarter] = -128u * totals[quarter];
        std::memcpy(&chunk.offsets[group * GROUP / RUN], offsets, sizeof offsets);
      } else {
        chunk.offsets[group] = -128u * totals[0] - 128u * totals[1] - 128u * totals[2] - 128u * totals[3];
      }
    }
  }

  static float pack(const float* weights, long depth, long column, char* panel) {
    for (long first = 0; first < depth; first += GROUP, panel += bytes(GROUP)) {
      const RotatedGroup rotated(weights + first);
      const float least = rotated.step<false, WEIGHT_LENGTH>();
      if (!std::isfinite(least)) return least;
      const uint32_t step = (load<uint32_t>(&least) + 0xffff) & 0xffff0000u;  // The next bfloat16 up.
      int32_t quads[GROUP / 4], totals[4];
      rotated.round<false>(load<float>(&step), quads, totals);
      for (long quad = 0; quad < GROUP / 4; quad++) store(panel + 4 * (quad * PANEL + column), quads[quad]);
      store<uint16_t>(panel + PANEL * GROUP + 4 * (column % LANES) + 2 * (column / LANES), step >> 16);
    }
    return 1;
  }

  // Scales one row's integer sums by the steps of its inputs and of a group of weights, and adds them.
  static void add_run(const Integers (&exact)[2], float step, const char* group, Sums& sums) {
    const Words steps = load<Words>(group + PANEL * GROUP);
    sums[0] += as_floats(exact[0]) * (Floats)(steps << 16) * step;
    sums[1] += as_floats(exact[1]) * (Floats)(steps & 0xffff0000u) * step;
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    for (long first = 0; first < depth; first += RUN) {
      const char *group = w + bytes(first), *quads = group + first % GROUP * PANEL;
      Integers exact[ROWS][2];
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) exact[row][0] = exact[row][1] = broadcast(&x[row].offsets[first / RUN]);
#pragma GCC unroll 16
      for (long k = 0; k < RUN; k += 4) {
        if (k % 16 == 0) ahead.advance<16 * PANEL>();
        const Integers left = load<Integers>(quads + k * PANEL), right = load<Integers>(quads + (k + 2) * PANEL);
#pragma GCC unroll 12
        for (int row = 0; row < ROWS; row++) {
          const Integers inputs = broadcast(x[row].values + first + k);
          add_quads(exact[row][0], left, inputs);
          add_quads(exact[row][1], right, inputs);
        }
      }
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) add_run(exact[row], x[row].steps[first / GROUP], group, sums[row]);
    }
    ahead.advance<2 * PANEL * CHUNK / GROUP>();  // For the steps.
  }
};
