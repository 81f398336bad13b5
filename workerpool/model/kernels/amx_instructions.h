// The AMX instructions that amx.h uses. Each of the eight registers is 16 rows of 64 bytes.
//
// They are written in assembly, since GCC's intrinsics do not tell the optimiser which memory they read and write.

#ifndef AMX_INSTRUCTIONS  // The tests put an emulation first, for processors that have no AMX.
#define AMX_INSTRUCTIONS

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace amx {

// Linux kills a process that uses the registers without having asked.
static inline bool ask_permission() {
  constexpr long ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

static inline void configure() {
  struct alignas(64) Configuration {
    uint8_t palette = 1, first_row = 0, reserved[14] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static_assert(sizeof(Configuration) == 64);
  static const Configuration configuration;
  asm volatile("ldtilecfg %0" ::"m"(configuration));
}

static inline void release() { asm volatile("tilerelease"); }

template <int R>
static inline void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(R));
}

template <int R>
static inline void load(const void* address, long stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(address), "r"(stride), "i"(R) : "memory");
}

template <int R>
static inline void store(void* address, long stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(address), "r"(stride), "i"(R) : "memory");
}

// SUMS [16][16] += X [16][32] times W [16][16][2], in bfloat16.
template <int SUMS, int X, int W>
static inline void add_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(X), "i"(W));
}

// SUMS [16][16] += X [16][64], signed, times W [16][16][4], unsigned.
template <int SUMS, int X, int W>
static inline void add_quads() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(X), "i"(W));
}

}  // namespace amx

#endif
