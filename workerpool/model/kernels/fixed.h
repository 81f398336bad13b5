// Products in 16-bit fixed point, which x86 does up to twice as fast as float32, of int16 or int8 weights.
//
// Each chunk of inputs is scaled to a Euclidean length of LENGTH steps, and no chunk of weights is longer.
// By Cauchy-Schwarz their product then fits in 32 bits, whatever the values.

#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "tile.h"

// Adds the products of the two int16 in each lane.
static inline void add_pairs(Integers (&sums)[2], Integers left, Integers right, Integers inputs) {
#if X86 && defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[0]) : "v"(inputs), "v"(left));
  asm("vpdpwssd %2, %1, %0" : "+v"(sums[1]) : "v"(inputs), "v"(right));
#elif X86
  Integers products;  // Given the intrinsics, GCC puts off the additions and runs out of registers.
  asm("vpmaddwd %3, %4, %2; vpmaddwd %3, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
      : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(inputs)
      : "v"(left), "v"(right));
#elif LANES == 4 && defined(__aarch64__)
  const auto products = [x = (int16x8_t)inputs](int16x8_t w) {
    return (Integers)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(w)), vmull_high_s16(x, w));
  };
  sums[0] += products((int16x8_t)left), sums[1] += products((int16x8_t)right);
#else
  const auto low = [](Integers pairs) { return (Integers)((Words)pairs << 16) >> 16; };
  const auto products = [&](Integers w) { return low(inputs) * low(w) + (inputs >> 16) * (w >> 16); };
  sums[0] += products(left), sums[1] += products(right);
#endif
}

// A panel is [depth / 2][PANEL][2], with one scale for each output.
template <class Weight>
struct Fixed : OnVectors {
  static constexpr float LENGTH = 32767;

  struct alignas(LINE) Chunk {
    int16_t values[CHUNK];
    float step;  // What one unit is worth.
  };

  static constexpr long bytes(long depth) { return sizeof(Weight) * PANEL * depth; }

  // A NaN or an infinity makes the step one too, and so every output that it should reach.
  static float step_of(const float* x, long depth) { return std::sqrt(dot(x, x, depth) + 1e-30f) * (1 / LENGTH); }

  template <class Integer>
  static void round(const float* x, long depth, float step, Integer* rounded) {
    const float gain = 1 / step;
#pragma omp simd
    for (long k = 0; k < depth; k++) rounded[k] = (Integer)(int32_t)std::rint(x[k] * gain);
  }

  static void convert(const float* x, long depth, Chunk& chunk) {
    round(x, depth, chunk.step = step_of(x, depth), chunk.values);
  }

  static float pack(const float* weights, long depth, long column, char* panel) {
    float step = 1e-30f;
    for (long first = 0; first < depth; first += CHUNK) {
      const float least = step_of(weights + first, std::min(CHUNK, depth - first));
      if (!std::isfinite(least)) return least;
      step = std::max(step, least);
    }
    if (sizeof(Weight) == 1) {
#pragma omp simd reduction(max : step)
      for (long k = 0; k < depth; k++) step = std::max(step, std::abs(weights[k]) * (1.f / 127));
    }
    for (long first = 0; first < depth; first += CHUNK) {
      Weight rounded[CHUNK];
      const long count = std::min(CHUNK, depth - first);
      round(weights + first, count, step, rounded);
      for (long k = 0; k < count; k += 2)
        std::memcpy((Weight*)(panel + bytes(first + k)) + 2 * column, rounded + k, 2 * sizeof(Weight));
    }
    return step;
  }

  // Spelt lane by lane, which compilers turn into one load.
  template <int... LANE>
  static Integers widen(const char* w, std::integer_sequence<int, LANE...>) {
    typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
    return (Integers)Halves{((const Weight*)w)[LANE]...};
  }

  template <int ROWS>
  static void multiply(const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    constexpr auto lanes = std::make_integer_sequence<int, 2 * LANES>();
    Integers exact[ROWS][2] = {};
    for (long first = 0; first < depth; first += 8) {
      ahead.advance<bytes(8)>();
#pragma GCC unroll 4
      for (long k = 0; k < 8; k += 2, w += bytes(2)) {
        const Integers left = widen(w, lanes), right = widen(w + bytes(1), lanes);
#pragma GCC unroll 12
        for (int row = 0; row < ROWS; row++) add_pairs(exact[row], left, right, broadcast(x[row].values + first + k));
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      sums[row][0] += x[row].step * __builtin_convertvector(exact[row][0], Floats);
      sums[row][1] += x[row].step * __builtin_convertvector(exact[row][1], Floats);
    }
  }
};
