// Stands in for amx_instructions.h, by the pseudocode in Intel's manual. It tests our use of the registers, and cannot
// test the real instructions.

#define AMX_INSTRUCTIONS

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx {

union Row {
  int8_t signed_bytes[64];
  uint8_t bytes[64];
  uint16_t halves[32];
  int32_t integers[16];
  float floats[16];
};

inline thread_local Row registers[8][16];
inline thread_local bool is_configured;

inline bool ask_permission() { return !std::getenv("REFUSE_AMX"); }
inline void configure() { is_configured = true; }
inline void release() { is_configured = false; }

inline Row* rows(int index) {
  if (!is_configured) std::abort();  // As the processor would.
  return registers[index];
}

template <int R>
void zero() {
  std::memset(rows(R), 0, 16 * sizeof(Row));
}

template <int R>
void load(const void* address, long stride) {
  for (int row = 0; row < 16; row++) std::memcpy(&rows(R)[row], (const char*)address + row * stride, sizeof(Row));
}

template <int R>
void store(void* address, long stride) {
  for (int row = 0; row < 16; row++) std::memcpy((char*)address + row * stride, &rows(R)[row], sizeof(Row));
}

inline float widened(uint16_t half) {
  Row row;
  row.halves[0] = 0, row.halves[1] = half;
  return row.floats[0];
}

template <int SUMS, int X, int W>
void add_pairs() {
  Row *sums = rows(SUMS), *x = rows(X), *w = rows(W);
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 32; k++) {
      for (int n = 0; n < 16; n++)
        sums[m].floats[n] += widened(x[m].halves[k]) * widened(w[k / 2].halves[2 * n + k % 2]);
    }
  }
}

template <int SUMS, int X, int W>
void add_quads() {
  Row *sums = rows(SUMS), *x = rows(X), *w = rows(W);
  for (int m = 0; m < 16; m++) {
    for (int k = 0; k < 64; k++) {
      for (int n = 0; n < 16; n++) sums[m].integers[n] += x[m].signed_bytes[k] * w[k / 4].bytes[4 * n + k % 4];
    }
  }
}

}  // namespace amx
