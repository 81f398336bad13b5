// Attention for rows of one position each, in float32. Each row reads only its own stretch of the KV.

#include <algorithm>

#include "functions.h"
#include "vectors.h"

constexpr long CHUNK = 16;  // Positions that stay in the cache while each head reads them, and the next are fetched.
constexpr long SUMS = 4;    // Kept going at once, since each addition waits for the one before it.

// The keys or the values of one head of one sequence.
struct Stretch {
  const float* first;
  long length, stride, size;

  const float* operator[](long position) const { return first + position * stride; }

  // Calls `work(head, first position, end)`, chunk by chunk.
  template <class Work>
  void read(long heads, Work work) const {
    for (long start = 0; start < length; start += CHUNK) {
      const long end = std::min(length, start + CHUNK);
      for (long head = 0; head < heads; head++) {
        for (long position = end + head; position < std::min(length, end + CHUNK); position += heads) {
          for (long i = 0; i < size; i += LINE / sizeof(float)) __builtin_prefetch((*this)[position] + i);
        }
        work(head, start, end);
      }
    }
  }
};

static inline void score(const float* query, Stretch keys, long position, long end, float* scores) {
  for (; keys.size % LANES == 0 && position + SUMS <= end; position += SUMS) {
    Floats sums[SUMS] = {};
    for (long i = 0; i < keys.size; i += LANES) {
      for (long j = 0; j < SUMS; j++) sums[j] += vector(query + i) * vector(keys[position + j] + i);
    }
    for (long j = 0; j < SUMS; j++) scores[position + j] = sum_of_lanes(sums[j]);
  }
  for (; position < end; position++) scores[position] = dot(query, keys[position], keys.size);
}

static void softmax(float* scores, long length, float scale) {
  const float greatest = *std::max_element(scores, scores + length);
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (long i = 0; i < length; i++) total += scores[i] = exponential((scores[i] - greatest) * scale);
#pragma omp simd
  for (long i = 0; i < length; i++) scores[i] /= total;
}

static inline void add_weighted(const float* weights, Stretch values, long first, long end, float* output) {
  long i = 0;
  for (; i + SUMS * LANES <= values.size; i += SUMS * LANES) {
    Floats sums[SUMS] = {};
    for (long position = first; position < end; position++) {
      for (long j = 0; j < SUMS; j++) sums[j] += weights[position] * vector(values[position] + i + j * LANES);
    }
    for (long j = 0; j < SUMS; j++) *(Floats*)(output + i + j * LANES) += sums[j];
  }
  for (; i < values.size; i++) {
    for (long position = first; position < end; position++) output[i] += weights[position] * values[position][i];
  }
}

// For the `group` heads that share these keys and values: queries and outputs are [group][size].
static bool attend_group(const float* queries, long group, Stretch keys, Stretch values, float* outputs) {
  const long length = keys.length, size = keys.size;
  const auto scores = allocate<float>(group * length);
  if (!scores) return false;
  keys.read(group, [&](long head, long first, long end) {
    score(queries + head * size, keys, first, end, &scores[head * length]);
  });
  for (long head = 0; head < group; head++) softmax(&scores[head * length], length, 1 / std::sqrt(float(size)));
  std::fill_n(outputs, group * size, 0.f);
  values.read(group, [&](long head, long first, long end) {
    add_weighted(&scores[head * length], values, first, end, outputs + head * size);
  });
  return true;
}

// Queries and outputs are [rows][heads][size], kv is [2][places][kv_heads][size], and spans are [rows][start, length].
// False if memory ran out.
extern "C" bool attend(const float* queries, const float* kv, const int64_t* spans, float* outputs,  //
                       long rows, long heads, long size, long places, long kv_heads, long threads) {
  const long group = heads / kv_heads, stride = kv_heads * size;
  bool succeeded = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(&& : succeeded)
  for (long item = 0; item < rows * kv_heads; item++) {
    const long row = item / kv_heads, start = spans[2 * row], length = spans[2 * row + 1], at = item * group * size;
    const Stretch keys{kv + start * stride + item % kv_heads * size, length, stride, size};
    const Stretch values{keys[places], length, stride, size};
    succeeded = succeeded && attend_group(queries + at, group, keys, values, outputs + at);
  }
  return succeeded;
}
