// Vectors as wide as the processor's, and aligned memory for them.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

constexpr long LINE = 64;  // Bytes of a cache line.

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef int16_t Pairs __attribute__((vector_size(4 * LANES), aligned(2)));

static inline Floats vector(const float* values) { return *(const Floats*)values; }

// Four at a time, which is far quicker than lane by lane.
static inline float sum_of_lanes(Floats whole) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &whole, sizeof whole);
  for (int part = 1; part < LANES / 4; part++) parts[0] += parts[part];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

static inline float dot(const float* a, const float* b, long size) {
  Floats sums = {};
  long i = 0;
  for (; i + LANES <= size; i += LANES) sums += vector(a + i) * vector(b + i);
  float total = sum_of_lanes(sums);
  for (; i < size; i++) total += a[i] * b[i];
  return total;
}

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

template <class Value>
using Buffer = std::unique_ptr<Value[], Free>;

// In whole cache lines. Null if memory ran out, since an exception may not leave a parallel region.
template <class Value>
static Buffer<Value> allocate(long count) {
  return Buffer<Value>((Value*)std::aligned_alloc(LINE, (count * sizeof(Value) / LINE + 1) * LINE));
}
