// A group of 64 values, rotated and then rounded to 8 bits.
//
// The rotation spreads an outlying value over its whole group, so that it does not cost the others their precision.
// Weights and inputs are rotated alike, which leaves their product as it was.

#pragma once

#include <cmath>
#include <utility>

#include "vectors.h"

constexpr long GROUP = 64;

class RotatedGroup {
 public:
  // A Hadamard transform. Some signs are flipped first, or it would gather the values' mean into an outlier.
  void rotate(const float* x) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      Eight v = load<Eight>(x + 8 * i) * (signs(i) / 8);
      v = swapped<1>(v) + v * signs(1);
      v = swapped<2>(v) + v * signs(2);
      values[i] = swapped<4>(v) + v * signs(4);
    }
#pragma GCC unroll 3
    for (int distance = 1; distance < 8; distance *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; i++) {
        if (i & distance) continue;
        const Eight a = values[i], b = values[i + distance];
        values[i] = a + b, values[i + distance] = a - b;
      }
    }
  }

  // The least step for each half of the group at which no value is over 127 steps.
  //   BOTH_HALVES  The halves share one step.
  //   IN_PAIRS     The two magnitudes of a pair together are not over 127 steps either.
  //   LENGTH       If it is not 0, no quarter of the group has a Euclidean length of more steps than this.
  template <bool BOTH_HALVES, bool IN_PAIRS, int LENGTH>
  void choose_steps(float (&steps)[2]) const {
    Eight greatest[4], squares[4];
#pragma GCC unroll 4
    for (int quarter = 0; quarter < 4; quarter++) {
      const Eight a = values[2 * quarter], b = values[2 * quarter + 1];
      greatest[quarter] = IN_PAIRS ? magnitude(a) + magnitude(b) : larger(magnitude(a), magnitude(b));
      squares[quarter] = a * a + b * b;
    }
    const Eight least = across(greatest, larger) * (1.f / 127);
    Eight square = least * least;
    if constexpr (LENGTH > 0) square = larger(square, across(squares, plus) * (1.f / (LENGTH * LENGTH)));
    square = larger(square, swapped<1>(square));
    if (BOTH_HALVES) square = larger(square, swapped<2>(square));
    // A NaN has reached all the values, so it reaches both steps.
    steps[0] = std::sqrt(square[0] + 1e-30f), steps[1] = std::sqrt(square[2] + 1e-30f);
  }

  // Writes 16 quads of bytes, each the value plus 128 or else `SIGNED`. A quad is two pairs. In each half of the group,
  // the quads' first pairs make one quarter and their second pairs another. Also gives each quarter's total.
  template <bool SIGNED>
  void round(const float (&steps)[2], void* quads, int32_t (&total)[4]) const {
    constexpr float ROUNDER = 0x1.8p23f + 128;  // Adding it leaves the nearest integer, plus 128, in the lowest byte.
    Eight pairs[4];
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      const float gain = 1 / steps[half];
      Eight shifted[4];
      Bits bytes = {};
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        shifted[i] = values[4 * half + i] * gain + ROUNDER;
        bytes |= ((Bits)shifted[i] & 255) << 8 * i;
      }
      store((char*)quads + 32 * half, SIGNED ? bytes ^ 0x80808080u : bytes);
      pairs[2 * half] = (shifted[0] - ROUNDER) + (shifted[1] - ROUNDER);
      pairs[2 * half + 1] = (shifted[2] - ROUNDER) + (shifted[3] - ROUNDER);
    }
    const Whole all = __builtin_convertvector(across(pairs, plus), Whole);
    std::memcpy(total, &all, sizeof total);
  }

 private:
  typedef float Eight __attribute__((vector_size(32)));
  typedef uint32_t Bits __attribute__((vector_size(32)));
  typedef int32_t Whole __attribute__((vector_size(32)));

  // A row of the Hadamard matrix of size 8.
  static Eight signs(int row) {
    const auto at = [row](int lane) { return __builtin_parity(row & lane) ? -1.f : 1.f; };
    return Eight{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }

  // Each lane changes places with the one that is `D` away.
  template <int D>
  static Eight swapped(Eight v) {
    return Eight{v[D], v[1 ^ D], v[2 ^ D], v[3 ^ D], v[4 ^ D], v[5 ^ D], v[6 ^ D], v[7 ^ D]};
  }

  static Eight magnitude(Eight v) { return (Eight)((Bits)v & 0x7fffffff); }
  static constexpr auto larger = [](Eight a, Eight b) { return a > b ? a : b; };
  static constexpr auto plus = [](Eight a, Eight b) { return a + b; };

  // Combines the lanes of each of four vectors. The results are in lanes 0 to 3.
  template <class Combine>
  static Eight across(const Eight (&v)[4], Combine combine) {
    const auto neighbours = [combine](Eight a, Eight b) {
      return combine(Eight{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]},
                     Eight{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]});
    };
    const Eight halves = neighbours(neighbours(v[0], v[1]), neighbours(v[2], v[3]));
    return combine(halves, swapped<4>(halves));
  }

  Eight values[8];
};
