// One pass through the language model's layers, as Stack in language.py defines it.

#include "attention.h"
#include "functions.h"
#include "low_rank.h"
#include "product.h"

struct LanguageLayer {
  const float *attention_gain, *mlp_gain;
  Matrix qkv, out, up, down;
  LowRank qkv_low_rank, out_low_rank, up_low_rank, down_low_rank;
};

struct Stack {
  const LanguageLayer* layers;
  long count, hidden, heads, kv_heads, head_size;
  float eps;
};

// Where a pass's rows belong in the KV.
struct Layout {
  float* kv;  // [layers][2][blocks][block_size][kv_heads][head_size]
  const int64_t *positions, *indices;
  const int64_t* adapters;  // Or null, if all rows are the base model's.
  const int32_t* tables;    // [rows][width]
  const float *cos, *sin;   // [rows][head_size / 2]
  long rows, width, blocks, block_size;
};

class Pass {
 public:
  Pass(const Stack& stack, const Layout& layout, float* x, long threads)
      : stack(stack),
        layout(layout),
        x{x, stack.hidden},
        kv_width(stack.kv_heads * stack.head_size),
        longest(*std::max_element(layout.positions, layout.positions + layout.rows) + 1),
        workspace(matrices(stack), layout.rows, threads),
        adapting(layout.adapters, layout.rows, most_ranks(stack)),
        attended_values(allocate<float>(layout.rows * stack.heads * stack.head_size)),
        scores(allocate<float>(threads * MOST_HEADS * longest)) {}

  void run(Team& team) const {
    const long rows = layout.rows, hidden = stack.hidden;
    const Rows attended{attended_values.get(), stack.heads * stack.head_size};
    Rows y{};  // The last product. Each residual is added while the next product's inputs are made.
    for (long index = 0; index < stack.count; index++) {
      const LanguageLayer& layer = stack.layers[index];
      y = adapting.multiply(team, workspace, layer.qkv, layer.qkv_low_rank, [&](long row, float* input) {
        if (index) add(y[row], hidden, x[row]);
        normalise(x[row], layer.attention_gain, hidden, stack.eps, input);
      });
      team.share(rows, [&](long row) { rotate_and_keep(index, row, y[row]); });
      attend_all(team, index, y, attended);
      y = adapting.multiply(team, workspace, layer.out, layer.out_low_rank,
                            [&](long row, float* input) { std::copy_n(attended[row], attended.stride, input); });
      y = adapting.multiply(team, workspace, layer.up, layer.up_low_rank, [&](long row, float* input) {
        add(y[row], hidden, x[row]);
        normalise(x[row], layer.mlp_gain, hidden, stack.eps, input);
      });
      y = adapting.multiply(team, workspace, layer.down, layer.down_low_rank,
                            [&](long row, float* input) { swiglu(y[row], layer.down.inputs, input); });
    }
    if (stack.count) team.share(rows, [&](long row) { add(y[row], hidden, x[row]); });
  }

 private:
  enum Side { KEYS, VALUES };

  static std::vector<const Matrix*> matrices(const Stack& stack) {
    std::vector<const Matrix*> all;
    for (const LanguageLayer* layer = stack.layers; layer < stack.layers + stack.count; layer++) {
      all.insert(all.end(), {&layer->qkv, &layer->out, &layer->up, &layer->down});
    }
    return all;
  }

  static long most_ranks(const Stack& stack) {
    long most = 0;
    for (const LanguageLayer* layer = stack.layers; layer < stack.layers + stack.count; layer++) {
      most = std::max({most, layer->qkv_low_rank.ranks, layer->out_low_rank.ranks, layer->up_low_rank.ranks,
                       layer->down_low_rank.ranks});
    }
    return most;
  }

  Rows pool(long layer, Side side) const {
    return {layout.kv + (2 * layer + side) * layout.blocks * layout.block_size * kv_width, kv_width};
  }

  // Turns a row's queries and keys by its position, in place, and writes its keys and values to the KV.
  void rotate_and_keep(long layer, long row, float* qkv) const {
    const long half = stack.head_size / 2;
    const float *cos = layout.cos + row * half, *sin = layout.sin + row * half;
    for (long head = 0; head < stack.heads + stack.kv_heads; head++) {
      float* v = qkv + head * stack.head_size;
#pragma omp simd
      for (long i = 0; i < half; i++) {
        const float first = v[i], second = v[half + i];
        v[i] = first * cos[i] - second * sin[i], v[half + i] = second * cos[i] + first * sin[i];
      }
    }
    const float* keys = qkv + stack.heads * stack.head_size;
    std::copy_n(keys, kv_width, pool(layer, KEYS)[layout.indices[row]]);
    std::copy_n(keys + kv_width, kv_width, pool(layer, VALUES)[layout.indices[row]]);
  }

  void attend_all(Team& team, long layer, Rows queries, Rows attended) const {
    const long size = stack.head_size, group = stack.heads / stack.kv_heads, parts = ceil_div(group, MOST_HEADS);
    team.share(stack.kv_heads * layout.rows * parts, [&](long item) {
      const long kv_head = item / parts / layout.rows, row = item / parts % layout.rows, part = item % parts;
      const auto branch = [&](Side side) {
        const int32_t* table = layout.tables + row * layout.width;
        return Branch{
            pool(layer, side)[0] + kv_head * size, table, layout.positions[row] + 1, layout.block_size, kv_width, size};
      };
      const long first = part * group / parts, heads = (part + 1) * group / parts - first;
      const long at = (kv_head * group + first) * size;
      float* own_scores = &scores[team.index * MOST_HEADS * longest];
      attend(heads, {queries[row] + at, size}, branch(KEYS), branch(VALUES), own_scores, {attended[row] + at, size});
    });
  }

  const Stack& stack;
  const Layout& layout;
  const Rows x;
  const long kv_width, longest;
  const Workspace workspace;
  const Adapting adapting;
  const Buffer<float> attended_values, scores;
};

// x is [rows][hidden], and becomes the result.
extern "C" bool language(const Stack* stack, const Layout* layout, float* x, long threads) {
  return within_memory([&] {
    const Pass pass(*stack, *layout, x, threads);
    Team::run(threads, [&](Team& team) { pass.run(team); });
  });
}
