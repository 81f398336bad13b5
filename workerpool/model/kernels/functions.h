// Elementwise functions, as close as float32, in forms that a compiler turns into vector code. NaN stays NaN.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "vectors.h"

// For x of at most 0: 2^n times Taylor's series of what is left. What is too small to matter becomes zero, since
// products of it would be denormal, and those take Intel's processors many times as long.
static inline float exponential(float x) {
  constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in a float's lowest bits.
  const float held = x < -40 ? -40 : x, shifted = held * 1.442695041f + ROUNDER, n = shifted - ROUNDER;
  const float left = held - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first is exact.
  float series = 1.f / 5040;
  for (const float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * left + coefficient;
  }
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < -40 ? 0 : series * power;
}

static inline float silu(float x) {
  const float small = exponential(-std::abs(x));
  return x * (x < 0 ? small : 1) / (1 + small);
}

// Abramowitz and Stegun's 26.2.19, which needs no exponential.
static inline float gelu(float x) {
  const float size = std::abs(x);
  float base = 5.383e-6f;
  for (const float coefficient : {4.88906e-5f, 3.80036e-5f, 3.2776263e-3f, 2.11410061e-2f, 4.9867347e-2f, 1.f}) {
    base = base * size + coefficient;
  }
  for (int squarings = 0; squarings < 4; squarings++) base *= base;
  return (x < 0 ? 0 : x) - 0.5f * size / base;
}

// What a row is multiplied by to have a root mean square of 1.
static inline float inverse_rms(const float* x, long width, float eps) {
  return 1 / std::sqrt(dot(x, x, width) / width + eps);
}

static inline void normalise(const float* x, const float* gain, long width, float eps, float* y) {
  const float scale = inverse_rms(x, width, eps);
#pragma omp simd
  for (long i = 0; i < width; i++) y[i] = x[i] * scale * gain[i];
}

// `width` gates are followed by their values.
static inline void swiglu(const float* gates, long width, float* y) {
#pragma omp simd
  for (long i = 0; i < width; i++) y[i] = silu(gates[i]) * gates[width + i];
}

static inline void add(const float* x, long width, float* y) {
#pragma omp simd
  for (long i = 0; i < width; i++) y[i] += x[i];
}

static inline void add_scaled(const float* x, const float* scale, long width, float* y) {
#pragma omp simd
  for (long i = 0; i < width; i++) y[i] += x[i] * scale[i];
}
