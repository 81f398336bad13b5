#include "product.h"

#include <climits>

#include "arithmetic.h"

constexpr long STREAM_BYTES = 16 * 1024;   // That each stream of the lookahead reads before they all move on.
constexpr long CACHED_BYTES = 256 * 1024;  // Of a block's inputs: what surely stays in the second-level cache.

// AMX takes products of at least so many rows.
static long bfloat16_amx_rows = LONG_MAX, rotated_amx_rows = LONG_MAX;

// As on_vectors, but on AMX if that is faster for so many rows.
template <class Work>
static void on_fastest(const Matrix& matrix, [[maybe_unused]] long rows, Work work) {
#ifdef WITH_AMX
  if (matrix.format == BFLOAT16_FOR_AMX && rows >= bfloat16_amx_rows) return work(Tag<Bfloat16OnAmx>());
  if (matrix.format == ROTATED_INT8 && rows >= rotated_amx_rows) return work(Tag<RotatedOnAmx>());
#endif
  on_vectors(matrix.format, work);
}

long Matrix::columns() const { return round_up(outputs, PANEL); }

long Matrix::depth() const {
  return on_vectors(format, [&](auto tag) { return round_up(inputs, decltype(tag)::Type::DEPTH_MULTIPLE); });
}

Workspace::Workspace(const std::vector<const Matrix*>& matrices, long rows, long threads) {
  long widest = 0, row_bytes = 0;
  for (const Matrix* matrix : matrices) {
    const long chunk = on_vectors(matrix->format, [](auto tag) { return sizeof(typename decltype(tag)::Type::Chunk); });
    widest = std::max(widest, matrix->columns());
    row_bytes = std::max(row_bytes, ceil_div(matrix->depth(), CHUNK) * chunk);
    staged_size = std::max(staged_size, matrix->depth());
  }
  staged = allocate<float>(threads * staged_size);
  result = allocate<float>(rows * (widest + LINE / sizeof(float)));
  converted = allocate<char>(rows * row_bytes + 16 * sizeof(Float32::Chunk));  // AMX reads rows 16 at a time.
}

void Workspace::convert(const Matrix& matrix, long rows, long first, long count, Rows x) const {
  on_fastest(matrix, rows, [&](auto tag) {
    using Arithmetic = typename decltype(tag)::Type;
    auto* chunks = (typename Arithmetic::Chunk*)converted.get() + first;
    for (long k = 0; k < x.stride; k += CHUNK, chunks += rows) {
      for (long row = 0; row < count; row++)
        Arithmetic::convert(x[row] + k, std::min(CHUNK, x.stride - k), chunks[row]);
    }
  });
}

template <class Arithmetic>
class Product {
 public:
  using Chunk = typename Arithmetic::Chunk;

  Product(const Matrix& matrix, const Chunk* x, long rows, Rows y)
      : matrix(matrix), x(x), y(y), rows(rows), columns(matrix.columns()), depth(matrix.depth()) {}

  void run(Team& team) const {
    [[maybe_unused]] const Arithmetic in_use;
    const long blocks = ceil_div(rows, BLOCK_ROWS), panels = columns / PANEL, chunks = ceil_div(depth, CHUNK);
    // A block's inputs are read again for each panel. If the cache cannot keep them, they are taken in slices.
    const long slices = std::min(chunks, ceil_div(ceil_div(rows, blocks) * chunks * sizeof(Chunk), CACHED_BYTES));
    for (long slice = 0; slice < slices; slice++) {
      const Range inputs{slice * chunks / slices * CHUNK, std::min(depth, (slice + 1) * chunks / slices * CHUNK)};
      team.share(blocks * panels, [&](long item) {
        multiply_panel(part_of(rows, blocks, item / panels), inputs, item % panels * PANEL);
      });
    }
  }

 private:
  struct Range {
    long first, end;

    long size() const { return end - first; }
  };

  // As equal as can be, since a thin tile leaves the multipliers idle.
  static Range part_of(long rows, long parts, long index) {
    constexpr long unit = Arithmetic::ROWS_AT_A_TIME;
    const long units = ceil_div(rows, unit);
    return {index * units / parts * unit, std::min(rows, (index + 1) * units / parts * unit)};
  }

  // Between slices, y holds the sums so far.
  void multiply_panel(Range block, Range inputs, long column) const {
    const float* scales = (const float*)matrix.packed;
    const char* panel = (const char*)(scales + columns) + column / PANEL * Arithmetic::bytes(depth);
    const long count = block.size(), tiles = ceil_div(count, Arithmetic::TILE_ROWS);
    alignas(LINE) Sums sums[BLOCK_ROWS];
    std::memset(sums, 0, round_up(count, Arithmetic::ROWS_AT_A_TIME) * sizeof(Sums));
    for (long row = 0; inputs.first && row < count; row++)
      std::memcpy(sums[row], y[block.first + row] + column, sizeof(Sums));

    Range tile[BLOCK_ROWS / Arithmetic::TILE_ROWS];
    for (long i = 0; i < tiles; i++) tile[i] = part_of(count, tiles, i);
    for (long k = inputs.first; k < inputs.end; k += CHUNK) {
      const long size = std::min(CHUNK, inputs.end - k), share = Arithmetic::bytes(size) / tiles;
      const char* weights = panel + Arithmetic::bytes(k);
      Lookahead ahead = lookahead(panel, inputs, k, tiles);
      for (long i = 0; i < tiles; i++, ahead.position += share) {
        const Chunk* chunks = x + k / CHUNK * rows + block.first + tile[i].first;
        multiply_tile<Arithmetic::TILE_ROWS>(tile[i].size(), chunks, size, weights, ahead, sums + tile[i].first);
      }
    }

    const bool is_last = inputs.end == depth;
    for (long side = 0; side < 2; side++, column += LANES) {
      const Floats scale = load<Floats>(scales + column), bias = load<Floats>(matrix.bias + column);
      for (long row = 0; row < count; row++) {
        store<Floats>(y[block.first + row] + column, is_last ? sums[row][side] * scale + bias : sums[row][side]);
      }
    }
  }

  // For the chunk at input `k`. Whole panels follow each other in memory, and slices of them do not.
  Lookahead lookahead(const char* panel, Range inputs, long k, long tiles) const {
    const long pace = ceil_div(Lookahead::BYTES, tiles);
    const auto at = [&](long input) { return (uintptr_t)panel + Arithmetic::bytes(input); };
    if (inputs.size() == depth) return {at(k) + Lookahead::STREAMS * STREAM_BYTES, STREAM_BYTES, pace};
    return {at(k + CHUNK < inputs.end ? k + CHUNK : depth + inputs.first), LINE, pace};
  }

  // The number of rows must be known when compiling, for their sums to be in registers.
  template <int ROWS>
  static void multiply_tile(long rows, const Chunk* x, long depth, const char* w, Lookahead ahead, Sums* sums) {
    if constexpr (constexpr int FEWER = ROWS - Arithmetic::ROWS_AT_A_TIME; FEWER > 0) {
      if (rows <= FEWER) return multiply_tile<FEWER>(rows, x, depth, w, ahead, sums);
    }
    Arithmetic::template multiply<ROWS>(x, depth, w, ahead, sums);
  }

  const Matrix& matrix;
  const Chunk* const x;
  const Rows y;
  const long rows, columns, depth;
};

Rows Workspace::multiply_converted(Team& team, const Matrix& matrix, long rows) const {
  // At a power of two, the rows of a panel would compete for one set of the cache.
  const Rows y{result.get(), matrix.columns() + (matrix.columns() % 128 ? 0 : long(LINE / sizeof(float)))};
  on_fastest(matrix, rows, [&](auto tag) {
    using Arithmetic = typename decltype(tag)::Type;
    Product<Arithmetic>(matrix, (const typename Arithmetic::Chunk*)converted.get(), rows, y).run(team);
  });
  return y;
}

// x is [rows][inputs], and y is [rows][outputs].
extern "C" bool product(const Matrix* matrix, const float* x, long rows, float* y, long threads) {
  constexpr long AT_ONCE = 8 * BLOCK_ROWS;
  return within_memory([&] {
    const Workspace workspace({matrix}, std::min(rows, AT_ONCE), threads);
    const long inputs = matrix->inputs, outputs = matrix->outputs;
    Team::run(threads, [&](Team& team) {
      for (long first = 0; first < rows; first += AT_ONCE) {
        const long count = std::min(AT_ONCE, rows - first);
        const Rows result = workspace.multiply(team, *matrix, count, [&](long row, float* input) {
          std::copy_n(x + (first + row) * inputs, inputs, input);
        });
        team.share_rows(count, outputs,
                        [&](long row) { std::copy_n(result[row], outputs, y + (first + row) * outputs); });
      }
    });
  });
}

// From now on AMX takes products of so many rows or more. False if it may not be used.
extern "C" bool use_amx(long bfloat16_rows, long rotated_rows) {
#ifdef WITH_AMX
  if (!amx::ask_permission()) return false;
#endif
  bfloat16_amx_rows = bfloat16_rows, rotated_amx_rows = rotated_rows;
  return true;
}
