// The whole denoising loop, as DiffusionHead in diffusion.py defines it.

#include "functions.h"
#include "product.h"

constexpr long STEPS_PER_PRODUCT = 10;  // How many steps' conditioning is held at once.

struct HeadLayer {
  const float* gain;
  Matrix up, down;
};

struct Head {
  const HeadLayer* layers;
  const float* time_embeddings;  // [timesteps][hidden]
  Matrix condition, modulate, first, last;
  long count;
  float eps;
};

struct Coefficients {
  float alpha, sigma, keep, now, before, spread;
};

struct Batch {
  const float* hidden;               // [sequences][2 branches][hidden]
  const float* cfg_scale;            // [sequences]
  const float* step_noise;           // [steps][sequences][latent]
  const int64_t* timesteps;          // [steps][sequences]
  const Coefficients* coefficients;  // [steps][sequences]
  long sequences, steps;
};

// A row is one branch of a sequence.
class Denoising {
 public:
  Denoising(const Head& head, const Batch& batch, float* latents, long threads)
      : head(head),
        batch(batch),
        rows(2 * batch.sequences),
        hidden(head.first.outputs),
        latent(head.first.inputs),
        x{latents, latent},
        conditioning({&head.condition}, rows, threads),
        modulating({&head.modulate}, rows * std::min(STEPS_PER_PRODUCT, batch.steps), threads),
        workspace(matrices(head), rows, threads),
        residuals(allocate<float>(rows * hidden)),
        cleans(allocate<float>(batch.sequences * latent)) {
    std::fill_n(cleans.get(), batch.sequences * latent, 0.f);
  }

  void run(Team& team) const {
    const Rows condition = conditioning.multiply(team, head.condition, rows, [&](long row, float* input) {
      std::copy_n(batch.hidden + row * hidden, hidden, input);
    });
    for (long first = 0; first < batch.steps; first += STEPS_PER_PRODUCT) {
      // The conditioning does not depend on x, so its weights are read once for all these steps.
      const long steps = std::min(STEPS_PER_PRODUCT, batch.steps - first);
      const Rows modulations = modulating.multiply(team, head.modulate, steps * rows, [&](long index, float* input) {
        const float* time = head.time_embeddings + batch.timesteps[first * batch.sequences + index / 2] * hidden;
        const float* own = condition[index % rows];
#pragma omp simd
        for (long i = 0; i < hidden; i++) input[i] = silu(own[i] + time[i]);
      });
      for (long step = 0; step < steps; step++) {
        solve(team, first + step, velocities(team, {modulations[step * rows], modulations.stride}));
      }
    }
  }

 private:
  static std::vector<const Matrix*> matrices(const Head& head) {
    std::vector<const Matrix*> all{&head.first, &head.last};
    for (long index = 0; index < head.count; index++)
      all.insert(all.end(), {&head.layers[index].up, &head.layers[index].down});
    return all;
  }

  // A row's modulation is a shift, a scale and a gate for each layer, and then a last shift and scale.
  Rows velocities(Team& team, Rows modulation) const {
    Rows y = workspace.multiply(team, head.first, rows,
                                [&](long row, float* input) { std::copy_n(x[row / 2], latent, input); });
    for (long index = 0;; index++) {
      const auto modulated = [&](long row, float* input) {
        float* residual = &residuals[row * hidden];
        const float *shift = modulation[row] + 3 * index * hidden, *scale = shift + hidden;
        if (index) add_scaled(y[row], shift - hidden, hidden, residual);  // By the gate of the layer before.
        if (!index) std::copy_n(y[row], hidden, residual);
        const float* gain = index < head.count ? head.layers[index].gain : nullptr;
        const float norm = inverse_rms(residual, hidden, head.eps);
        for (long i = 0; i < hidden; i++)
          input[i] = residual[i] * norm * (gain ? gain[i] : 1) * (1 + scale[i]) + shift[i];
      };
      if (index == head.count) return workspace.multiply(team, head.last, rows, modulated);
      const HeadLayer& layer = head.layers[index];
      y = workspace.multiply(team, layer.up, rows, modulated);
      y = workspace.multiply(team, layer.down, rows,
                             [&](long row, float* input) { swiglu(y[row], layer.down.inputs, input); });
    }
  }

  void solve(Team& team, long step, Rows velocity) const {
    team.share_rows(batch.sequences, latent, [&](long sequence) {
      const Coefficients c = batch.coefficients[step * batch.sequences + sequence];
      const float *positive = velocity[2 * sequence], *negative = velocity[2 * sequence + 1];
      const float* noise = batch.step_noise + (step * batch.sequences + sequence) * latent;
      float *noisy = x[sequence], *previous = &cleans[sequence * latent];
      for (long i = 0; i < latent; i++) {
        const float guided = negative[i] + batch.cfg_scale[sequence] * (positive[i] - negative[i]);
        const float clean = c.alpha * noisy[i] - c.sigma * guided;
        noisy[i] = c.keep * noisy[i] + c.now * clean + c.before * previous[i] + c.spread * noise[i];
        previous[i] = clean;
      }
    });
  }

  const Head& head;
  const Batch& batch;
  const long rows, hidden, latent;
  const Rows x;
  const Workspace conditioning, modulating, workspace;
  const Buffer<float> residuals, cleans;
};

// `latents` is [sequences][latent]: noise before, and the result after.
extern "C" bool denoise(const Head* head, const Batch* batch, float* latents, long threads) {
  return within_memory([&] {
    const Denoising denoising(*head, *batch, latents, threads);
    Team::run(threads, [&](Team& team) { denoising.run(team); });
  });
}
