// Attention over block tables, in float32. A row reads its own branch, up to its own position.

#pragma once

#include <algorithm>

#include "functions.h"
#include "vectors.h"

constexpr int MOST_HEADS = LANES == 16 ? 8 : 6;  // That are taken at once: two sums for each must fit in the registers.

// A branch's keys or values, for one KV head.
struct Branch {
  float* pool;  // [blocks][block_size], `stride` apart
  const int32_t* table;
  long length, block_size, stride, size;

  // Calls `work(a block's rows, its first position, how many it has)`, and meanwhile fetches the next.
  template <class Work>
  void read(Work work) const {
    for (long index = 0, first = 0; first < length; index++, first += block_size) {
      for (long at = 0; at < std::min(block_size, length - first - block_size); at++) {
        for (long i = 0; i < size; i += LINE / sizeof(float)) __builtin_prefetch(block(index + 1)[at] + i, 0, 2);
      }
      work(block(index), first, std::min(block_size, length - first));
    }
  }

  Rows block(long index) const { return {pool + table[index] * block_size * stride, stride}; }
};

// scores [HEADS][count] = queries [HEADS][size] times keys [count][size]
template <int HEADS>
static inline void score(Rows queries, Rows keys, long count, long size, Rows scores) {
  long at = 0;
  for (; size % LANES == 0 && at + 2 <= count; at += 2) {
    Floats sums[HEADS][2] = {};
    for (long i = 0; i < size; i += LANES) {
      const Floats first = load<Floats>(keys[at] + i), second = load<Floats>(keys[at + 1] + i);
#pragma GCC unroll 8
      for (int head = 0; head < HEADS; head++) {
        const Floats query = load<Floats>(queries[head] + i);
        sums[head][0] += query * first, sums[head][1] += query * second;
      }
    }
#pragma GCC unroll 8
    for (int head = 0; head < HEADS; head++) {
      scores[head][at] = sum_of_lanes(sums[head][0]), scores[head][at + 1] = sum_of_lanes(sums[head][1]);
    }
  }
  for (; at < count; at++) {
    for (int head = 0; head < HEADS; head++) scores[head][at] = dot(queries[head], keys[at], size);
  }
}

static inline void softmax(float* scores, long length, float scale) {
  float greatest = scores[0], total = 0;
#pragma omp simd reduction(max : greatest)
  for (long i = 0; i < length; i++) greatest = scores[i] > greatest ? scores[i] : greatest;
#pragma omp simd reduction(+ : total)
  for (long i = 0; i < length; i++) total += scores[i] = exponential((scores[i] - greatest) * scale);
  const float share = 1 / total;
#pragma omp simd
  for (long i = 0; i < length; i++) scores[i] *= share;
}

// outputs [HEADS][size] += weights [HEADS][count] times values [count][size]
template <int HEADS>
static inline void add_weighted(Rows weights, Rows values, long count, long size, Rows outputs) {
  long i = 0;
  for (; i + 2 * LANES <= size; i += 2 * LANES) {
    Floats sums[HEADS][2] = {};
    for (long at = 0; at < count; at++) {
      const Floats left = load<Floats>(values[at] + i), right = load<Floats>(values[at] + i + LANES);
#pragma GCC unroll 8
      for (int head = 0; head < HEADS; head++) {
        sums[head][0] += weights[head][at] * left, sums[head][1] += weights[head][at] * right;
      }
    }
#pragma GCC unroll 8
    for (int head = 0; head < HEADS; head++) {
      *(Floats*)(outputs[head] + i) += sums[head][0], *(Floats*)(outputs[head] + i + LANES) += sums[head][1];
    }
  }
  for (; i < size; i++) {
    for (int head = 0; head < HEADS; head++) {
      for (long at = 0; at < count; at++) outputs[head][i] += weights[head][at] * values[at][i];
    }
  }
}

// For up to HEADS heads that share these keys and values. Queries and outputs are [heads][size], and `scores` has room
// for [heads][length].
template <int HEADS = MOST_HEADS>
static void attend(long heads, Rows queries, Branch keys, Branch values, float* scores, Rows outputs) {
  if constexpr (HEADS > 1) {
    if (heads < HEADS) return attend<HEADS - 1>(heads, queries, keys, values, scores, outputs);
  }
  const long length = keys.length, size = keys.size;
  keys.read(
      [&](Rows block, long first, long count) { score<HEADS>(queries, block, count, size, {scores + first, length}); });
  for (long head = 0; head < HEADS; head++) softmax(scores + head * length, length, 1 / std::sqrt(float(size)));
  std::fill(outputs[0], outputs[HEADS], 0.f);
  values.read([&](Rows block, long first, long count) {
    add_weighted<HEADS>({scores + first, length}, block, count, size, outputs);
  });
}
