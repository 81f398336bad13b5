// A whole block of the codec, as Block in codec.py defines it, so that its rows stay in the processor's cache.

#include <cmath>

#include "layers.h"

constexpr long TAPS = 7, HISTORY = TAPS - 1;

// The rows of a block's `vectors`, each as wide as the block.
enum Vector { NORM_GAIN, BIAS, FFN_NORM_GAIN, FFN_GAMMA, FIRST_TAP };

static inline void normalise(const float* x, const float* gain, long width, float eps, float* y) {
  const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
#pragma omp simd
  for (long i = 0; i < width; i++) y[i] = x[i] * scale * gain[i];
}

// x and y are [sequences][steps][width], and both histories [sequences][HISTORY][width]. False if memory ran out.
extern "C" bool codec_block(const float* x, const float* history, const float* vectors, float* y, float* next_history,
                            const void* up_weights, const float* up_affine, long up_columns, long width, long up_type,
                            const void* weights, const float* affine, long columns, long inner, long type,  //
                            long sequences, long steps, float eps, long threads) {
  const Layer up{up_weights, up_affine, up_columns, width, up_type}, down{weights, affine, columns, inner, type};
  const auto of = [=](long vector) { return vectors + vector * width; };
  return share_out(sequences * steps, threads, [&](long first, long count, long team) {
    const long earliest = std::max(0L, first - HISTORY), end = first + count;
    const auto normed = allocate<float>((end - earliest) * width), ffn_input = allocate<float>(count * width);
    const auto ffn_output = allocate<float>(count * columns);
    const FeedForward pair(up, down, false, count);
    if (!normed || !ffn_input || !ffn_output || !pair.has_memory()) return false;
#pragma omp parallel num_threads(team)
    {
#pragma omp for schedule(static)
      for (long row = earliest; row < end; row++) {
        normalise(x + row * width, of(NORM_GAIN), width, eps, &normed[(row - earliest) * width]);
      }
#pragma omp for schedule(static) nowait
      for (long row = first; row < end; row++) {
        const long sequence = uint32_t(row) / uint32_t(steps), step = row - sequence * steps;
        const float* window[TAPS];
        for (long tap = 0; tap < TAPS; tap++) {
          window[tap] = step + tap < HISTORY ? history + (sequence * HISTORY + step + tap) * width
                                             : &normed[(row + tap - HISTORY - earliest) * width];
        }
#pragma omp simd
        for (long i = 0; i < width; i++) {
          float sum = x[row * width + i] + of(BIAS)[i];
#pragma GCC unroll 7
          for (long tap = 0; tap < TAPS; tap++) sum += window[tap][i] * of(FIRST_TAP + tap)[i];
          y[row * width + i] = sum;
        }
        for (long kept = 0; step == steps - 1 && kept < HISTORY; kept++) {
          std::copy_n(window[kept + 1], width, next_history + (sequence * HISTORY + kept) * width);
        }
      }
#pragma omp for schedule(static)
      for (long row = first; row < end; row++) {
        normalise(y + row * width, of(FFN_NORM_GAIN), width, eps, &ffn_input[(row - first) * width]);
      }
      pair.run(Source::rows(ffn_input.get(), width), 0, ffn_output.get());
#pragma omp barrier
#pragma omp for schedule(static) nowait
      for (long row = first; row < end; row++) {
        const float* output = &ffn_output[(row - first) * columns];
#pragma omp simd
        for (long i = 0; i < width; i++) y[row * width + i] += output[i] * of(FFN_GAMMA)[i];
      }
    }
    return true;
  });
}
