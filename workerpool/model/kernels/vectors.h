// Vectors as wide as the processor's, and aligned memory for them.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// Whether a vector is one register of x86, so that its instructions can be named.
#if (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
#define X86 1
#else
#define X86 0
#endif

constexpr long LINE = 64;  // Bytes of a cache line.

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

constexpr long ceil_div(long count, long size) { return (count + size - 1) / size; }
constexpr long round_up(long count, long size) { return ceil_div(count, size) * size; }

template <class Value>
static inline Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
static inline void store(void* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}

// Four bytes, in every lane.
static inline Integers broadcast(const void* address) {
#if X86
  Integers lanes;  // AMD's processors do this in the load unit only if it is asked for as floats.
  asm("vbroadcastss %1, %0" : "=v"(lanes) : "m"(*(const char (*)[4])address));
  return lanes;
#else
  return Integers{} + load<int32_t>(address);
#endif
}

// Four at a time, which is far quicker than lane by lane.
static inline float sum_of_lanes(Floats whole) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  std::memcpy(parts, &whole, sizeof whole);
  for (int part = 1; part < LANES / 4; part++) parts[0] += parts[part];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

static inline float dot(const float* a, const float* b, long size) {
  Floats sums[4] = {};  // Several, since each addition waits for the one before it.
  long i = 0;
  for (; i + 4 * LANES <= size; i += 4 * LANES) {
    for (long j = 0; j < 4; j++) sums[j] += load<Floats>(a + i + j * LANES) * load<Floats>(b + i + j * LANES);
  }
  for (; i + LANES <= size; i += LANES) sums[0] += load<Floats>(a + i) * load<Floats>(b + i);
  float total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < size; i++) total += a[i] * b[i];
  return total;
}

// Rows of floats that lie `stride` apart.
struct Rows {
  float* first;
  long stride;

  float* operator[](long row) const { return first + row * stride; }
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

template <class Value>
using Buffer = std::unique_ptr<Value[], Free>;

// In whole cache lines. It may throw, so it is called before the threads start.
template <class Value>
static Buffer<Value> allocate(long count) {
  void* memory = std::aligned_alloc(LINE, round_up(count * sizeof(Value) + !count, LINE));
  return memory ? Buffer<Value>((Value*)memory) : throw std::bad_alloc();
}

// What each exported function returns: false if memory ran out.
template <class Work>
static bool within_memory(Work work) try {
  work();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
