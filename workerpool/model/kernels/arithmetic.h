// Which arithmetic multiplies each format.

#pragma once

#include "fixed.h"
#include "floats.h"
#include "product.h"
#include "rotated.h"

#ifdef WITH_AMX
#include "amx.h"
#endif

template <class Arithmetic>
struct Tag {
  using Type = Arithmetic;
};

// Calls `work(Tag<the format's arithmetic on vectors>)`.
template <class Work>
static auto on_vectors(long format, Work work) {
  if (format == FLOAT32) return work(Tag<Float32>());
  if (format == BFLOAT16 || format == BFLOAT16_FOR_AMX) return work(Tag<Bfloat16>());
  if (format == INT16) return work(Tag<Fixed<int16_t>>());
  if (format == INT8) return work(Tag<Fixed<int8_t>>());
  return work(Tag<Rotated>());
}
