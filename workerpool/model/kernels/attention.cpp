// Decode attention over block tables, in float32. Each row reads its own branch, up to its own position.

#include <algorithm>

#include "functions.h"
#include "vectors.h"

constexpr long SUMS = 4;  // Kept going at once, since each addition waits for the one before it.

// One block's keys or values, for one KV head.
struct Block {
  const float* first;
  long length, stride, size;

  const float* operator[](long position) const { return first + position * stride; }
};

// A branch's keys or values, for one KV head.
struct Branch {
  const float* pool;
  const int32_t* table;
  long length, block_size, stride, size;

  // Empty past the end.
  Block block(long index) const {
    const long left = std::clamp(length - index * block_size, 0L, block_size);
    return {left ? pool + table[index] * block_size * stride : pool, left, stride, size};
  }

  // Calls `work(head, block, its first position)`. A block stays in the cache for all heads while the next is fetched.
  template <class Work>
  void read(long heads, Work work) const {
    for (long index = 0; index * block_size < length; index++) {
      const Block current = block(index), next = block(index + 1);
      for (long head = 0; head < heads; head++) {
        for (long position = head; position < next.length; position += heads) {
          for (long i = 0; i < size; i += LINE / sizeof(float)) __builtin_prefetch(next[position] + i);
        }
        work(head, current, index * block_size);
      }
    }
  }
};

static inline void score(const float* query, Block keys, float* scores) {
  long position = 0;
  for (; keys.size % LANES == 0 && position + SUMS <= keys.length; position += SUMS) {
    Floats sums[SUMS] = {};
    for (long i = 0; i < keys.size; i += LANES) {
      for (long j = 0; j < SUMS; j++) sums[j] += vector(query + i) * vector(keys[position + j] + i);
    }
    for (long j = 0; j < SUMS; j++) scores[position + j] = sum_of_lanes(sums[j]);
  }
  for (; position < keys.length; position++) scores[position] = dot(query, keys[position], keys.size);
}

static void softmax(float* scores, long length, float scale) {
  const float greatest = *std::max_element(scores, scores + length);
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (long i = 0; i < length; i++) total += scores[i] = exponential((scores[i] - greatest) * scale);
#pragma omp simd
  for (long i = 0; i < length; i++) scores[i] /= total;
}

static inline void add_weighted(const float* weights, Block values, float* output) {
  long i = 0;
  for (; i + SUMS * LANES <= values.size; i += SUMS * LANES) {
    Floats sums[SUMS] = {};
    for (long position = 0; position < values.length; position++) {
      for (long j = 0; j < SUMS; j++) sums[j] += weights[position] * vector(values[position] + i + j * LANES);
    }
    for (long j = 0; j < SUMS; j++) *(Floats*)(output + i + j * LANES) += sums[j];
  }
  for (; i < values.size; i++) {
    for (long position = 0; position < values.length; position++) output[i] += weights[position] * values[position][i];
  }
}

// For the `group` heads that share these keys and values: queries and outputs are [group][size].
static bool attend_group(const float* queries, long group, Branch keys, Branch values, float* outputs) {
  const long length = keys.length, size = keys.size;
  const auto scores = allocate<float>(group * length);
  if (!scores) return false;
  keys.read(group, [&](long head, Block block, long first) {
    score(queries + head * size, block, &scores[head * length + first]);
  });
  for (long head = 0; head < group; head++) softmax(&scores[head * length], length, 1 / std::sqrt(float(size)));
  std::fill_n(outputs, group * size, 0.f);
  values.read(group, [&](long head, Block block, long first) {
    add_weighted(&scores[head * length + first], block, outputs + head * size);
  });
  return true;
}

// Queries and outputs are [rows][heads][size], kv is [2][blocks][block_size][kv_heads][size], positions are [rows],
// and tables are [rows][width]. False if memory ran out.
extern "C" bool attend(const float* queries, const float* kv, const int64_t* positions, const int32_t* tables,
                       float* outputs, long rows, long heads, long size, long blocks, long block_size, long kv_heads,
                       long width, long threads) {
  const long group = heads / kv_heads, stride = kv_heads * size;
  bool succeeded = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(&& : succeeded)
  for (long item = 0; item < rows * kv_heads; item++) {
    const long row = item / kv_heads, at = item * group * size;
    const Branch keys{kv + item % kv_heads * size, tables + row * width, positions[row] + 1, block_size, stride, size};
    Branch values = keys;
    values.pool += blocks * block_size * stride;
    succeeded = succeeded && attend_group(queries + at, group, keys, values, outputs + at);
  }
  return succeeded;
}
