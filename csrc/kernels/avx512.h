// What the AVX-512 kernels share, with VNNI or without. Eight rows by both panels stay in sixteen registers.
#pragma once

#include <immintrin.h>

#include "simd.h"

namespace unmask {
namespace {  // each file keeps a copy that is compiled for its own instructions

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  static constexpr int kInt8Rows = 8;
  static constexpr int kInt8Columns = kTile;
  static constexpr int kFloatRows = 8;

  static UNMASK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static UNMASK_INLINE Floats from_half(const Half* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }

  static UNMASK_INLINE void to_half(Floats v, Half* to) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace unmask
