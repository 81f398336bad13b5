// A whole encoder or decoder with its state, as Codec in codec.py defines it.

#include "functions.h"
#include "product.h"

constexpr long TAPS = 7;

// The rows of a block's `vectors`, each as wide as the block.
enum Vector { NORM_GAIN, BIAS, FFN_NORM_GAIN, FFN_GAMMA, FIRST_TAP };

// A convolution has only `up`, and no vectors.
struct CodecLayer {
  const float* vectors;
  Matrix up, down;
  long inputs, outputs, kernel, stride;
  float eps;

  const float* vector(long index) const { return vectors + index * inputs; }
  long history() const { return kernel - stride; }
  long windows(long steps) const { return ceil_div(steps, stride); }
  long padded_steps(long steps) const { return history() + windows(steps) * stride; }
  long steps_after(long steps) const { return vectors ? steps : windows(steps) * up.outputs / outputs; }
};

struct Codec {
  const CodecLayer* layers;
  long count;
};

struct Stream {
  const float* input;  // [sequences][steps][the first layer's inputs]
  const float* state;  // [sequences][each layer's history]
  float *output, *next_state;
  long sequences, steps, state_size;
};

class CodecPass {
 public:
  CodecPass(const Codec& codec, const Stream& stream, long threads) : codec(codec), stream(stream) {
    std::vector<const Matrix*> shared_matrices, own_matrices;
    long steps = stream.steps, most_values = 0, most_shared_rows = 0;
    for (const CodecLayer* layer = codec.layers; layer < codec.layers + codec.count; layer++) {
      const long rows = stream.sequences * layer->windows(steps);
      auto& matrices = has_blocks_for_all(rows, threads) ? own_matrices : shared_matrices;
      matrices.push_back(&layer->up);
      if (layer->vectors) matrices.push_back(&layer->down);
      if (!has_blocks_for_all(rows, threads)) most_shared_rows = std::max(most_shared_rows, rows);
      most_values = std::max(most_values, layer->padded_steps(steps) * layer->inputs);
      steps = layer->steps_after(steps);
      most_values = std::max(most_values, steps * layer->outputs);
    }
    values = allocate<float>(stream.sequences * most_values);
    padded = allocate<float>(stream.sequences * most_values);
    for (long thread = 0; thread < threads; thread++) workspaces.emplace_back(own_matrices, BLOCK_ROWS, 1);
    workspaces.emplace_back(shared_matrices, most_shared_rows, threads);
  }

  void run(Team& team) const {
    const float* x = stream.input;
    for (long index = 0, steps = stream.steps, offset = 0; index < codec.count; index++) {
      const CodecLayer& layer = codec.layers[index];
      float* y = index == codec.count - 1 ? stream.output : values.get();
      follow_history(team, layer, x, steps, offset);
      share_windows(team, stream.sequences * layer.windows(steps),
                    [&](Team& team, const Workspace& workspace, long first, long count) {
                      if (layer.vectors) block(team, workspace, layer, steps, first, count, x, y);
                      if (!layer.vectors) convolve(team, workspace, layer, steps, first, count, y);
                    });
      x = y, steps = layer.steps_after(steps), offset += layer.history() * layer.inputs;
    }
  }

 private:
  static bool has_blocks_for_all(long rows, long threads) { return rows >= 2 * threads * BLOCK_ROWS; }

  // The threads share a few rows, and split the weights between them. Of many rows each takes whole blocks, which then
  // never leave its cache.
  template <class Work>
  void share_windows(Team& team, long rows, Work work) const {
    const long threads = workspaces.size() - 1, blocks = round_up(ceil_div(rows, BLOCK_ROWS), threads);
    if (!has_blocks_for_all(rows, threads)) return work(team, workspaces.back(), 0, rows);
    team.share(blocks, [&](long block) {
      Team alone = Team::alone();
      const long first = block * rows / blocks;
      work(alone, workspaces[team.index], first, (block + 1) * rows / blocks - first);
    });
  }

  // Fills `padded` with each sequence's history and then its steps, normalised for a block. The last of those become
  // the next history.
  void follow_history(Team& team, const CodecLayer& layer, const float* x, long steps, long offset) const {
    const long width = layer.inputs, history = layer.history(), length = layer.padded_steps(steps);
    team.share_rows(stream.sequences * length, width, [&](long row) {
      const long sequence = uint32_t(row) / uint32_t(length), at = row - sequence * length, step = at - history;
      float* y = &padded[row * width];
      if (step < 0) {
        std::copy_n(stream.state + sequence * stream.state_size + offset + at * width, width, y);
      } else if (step >= steps) {  // Only at the end of a voice.
        std::fill_n(y, width, 0.f);
      } else if (layer.vectors) {
        normalise(x + (sequence * steps + step) * width, layer.vector(NORM_GAIN), width, layer.eps, y);
      } else {
        std::copy_n(x + (sequence * steps + step) * width, width, y);
      }
      if (const long kept = at - (length - history); kept >= 0) {
        std::copy_n(y, width, stream.next_state + sequence * stream.state_size + offset + kept * width);
      }
    });
  }

  // [kernel][inputs], counted through all the sequences.
  const float* window(const CodecLayer& layer, long windows, long index) const {
    const long sequence = uint32_t(index) / uint32_t(windows);
    return &padded[(index * layer.stride + sequence * layer.history()) * layer.inputs];
  }

  void convolve(Team& team, const Workspace& workspace, const CodecLayer& layer, long steps, long first, long count,
                float* y) const {
    const long windows = layer.windows(steps), width = layer.up.outputs;
    const Rows result = workspace.multiply(team, layer.up, count, [&](long row, float* input) {
      std::copy_n(window(layer, windows, first + row), layer.up.inputs, input);
    });
    team.share_rows(count, width, [&](long row) { std::copy_n(result[row], width, y + (first + row) * width); });
  }

  // x and y may be the same.
  void block(Team& team, const Workspace& workspace, const CodecLayer& layer, long steps, long first, long count,
             const float* x, float* y) const {
    const long width = layer.inputs, inner_width = layer.down.inputs;
    const float *bias = layer.vector(BIAS), *taps = layer.vector(FIRST_TAP);
    const Rows inner = workspace.multiply(team, layer.up, count, [&](long row, float* input) {
      const float *normed = window(layer, steps, first + row), *residual = x + (first + row) * width;
      float* mixed = y + (first + row) * width;
#pragma omp simd
      for (long i = 0; i < width; i++) {
        float sum = residual[i] + bias[i];
#pragma GCC unroll 7
        for (long tap = 0; tap < TAPS; tap++) sum += normed[tap * width + i] * taps[tap * width + i];
        mixed[i] = sum;
      }
      normalise(mixed, layer.vector(FFN_NORM_GAIN), width, layer.eps, input);
    });
    const Rows result = workspace.multiply(team, layer.down, count, [&](long row, float* input) {
      const float* own = inner[row];
#pragma omp simd
      for (long i = 0; i < inner_width; i++) input[i] = gelu(own[i]);
    });
    team.share_rows(count, width, [&](long row) {
      add_scaled(result[row], layer.vector(FFN_GAMMA), width, y + (first + row) * width);
    });
  }

  const Codec& codec;
  const Stream& stream;
  Buffer<float> values, padded;
  std::vector<Workspace> workspaces;  // One for each thread, and then the team's.
};

extern "C" bool codec(const Codec* codec, const Stream* stream, long threads) {
  return within_memory([&] {
    const CodecPass pass(*codec, *stream, threads);
    Team::run(threads, [&](Team& team) { pass.run(team); });
  });
}
