// y = (x @ w.T) * scale + bias, in float32, for weights stored as float32, bfloat16 or int8.
//
// A frame is bound by reading weights, so they stay narrow in memory and are widened in registers.
// They are laid out as [columns / PANEL][depth][PANEL], which each thread reads front to back.
// Every output is summed in one fixed order, so a row's result does not depend on its batch.

#include <cstdint>
#include <utility>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

constexpr long PANEL = 2 * LANES;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE_ROWS = 12;  // Two sums a row must fit in the registers: 32 here,
#else
constexpr int TILE_ROWS = 6;  // and 16 here.
#endif
constexpr long BLOCK_ROWS = 96;  // Rows that share one pass over the weights.
constexpr long PREFETCH_BYTES = 2048;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

static inline void widen(const float* w, Floats& left, Floats& right) {
  left = *(const Floats*)w;
  right = *(const Floats*)(w + LANES);
}

// A bfloat16 is the top half of a float32. Each word holds a left column and a right one.
static inline void widen(const uint16_t* w, Floats& left, Floats& right) {
  const Words pairs = *(const Words*)w;
  left = (Floats)(pairs << 16);
  right = (Floats)(pairs & 0xffff0000u);
}

// Spelt lane by lane, which compilers turn into one widening load.
template <int... LANE>
static inline Floats widen(const int8_t* w, std::integer_sequence<int, LANE...>) {
  return __builtin_convertvector((Integers{w[LANE]...}), Floats);
}

static inline void widen(const int8_t* w, Floats& left, Floats& right) {
  left = widen(w, std::make_integer_sequence<int, LANES>());
  right = widen(w + LANES, std::make_integer_sequence<int, LANES>());
}

template <int ROWS, class Weight>
static void tile(long rows, const float* x, const Weight* w, const float* scale, const float* bias, float* y,
                 long columns, long depth) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return tile<ROWS - 1>(rows, x, w, scale, bias, y, columns, depth);
  }
  Floats sums[ROWS][2] = {};
#pragma GCC unroll 4
  for (long k = 0; k < depth; k++, w += PANEL) {
    __builtin_prefetch((const char*)w + PREFETCH_BYTES);
    Floats left, right;
    widen(w, left, right);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      sums[row][0] += x[row * depth + k] * left;
      sums[row][1] += x[row * depth + k] * right;
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    Floats* out = (Floats*)(y + row * columns);
    out[0] = sums[row][0] * ((const Floats*)scale)[0] + ((const Floats*)bias)[0];
    out[1] = sums[row][1] * ((const Floats*)scale)[1] + ((const Floats*)bias)[1];
  }
}

template <class Weight>
static void product(const float* x, const Weight* w, const float* scale, const float* bias, float* y, long rows,
                    long columns, long depth, int threads) {
  const long blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  // Guided, since cores that share a machine do not keep pace with each other.
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
  for (long block = 0; block < blocks; block++) {
    for (long column = 0; column < columns; column += PANEL) {
      const long first = block * rows / blocks, count = (block + 1) * rows / blocks - first;
      const long tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
      for (long i = 0; i < tiles; i++) {  // Of even sizes, since a thin tile leaves the multipliers idle.
        const long row = first + i * count / tiles, end = first + (i + 1) * count / tiles;
        tile<TILE_ROWS>(end - row, x + row * depth, w + column * depth, scale + column, bias + column,
                        y + row * columns + column, columns, depth);
      }
    }
  }
}

extern "C" long panel_width() { return PANEL; }

extern "C" void panel_product(const float* x, const void* w, const float* scale, const float* bias, float* y,
                              long rows, long columns, long depth, long weight_bytes, long threads) {
  if (weight_bytes == 4) product(x, (const float*)w, scale, bias, y, rows, columns, depth, threads);
  if (weight_bytes == 2) product(x, (const uint16_t*)w, scale, bias, y, rows, columns, depth, threads);
  if (weight_bytes == 1) product(x, (const int8_t*)w, scale, bias, y, rows, columns, depth, threads);
}
