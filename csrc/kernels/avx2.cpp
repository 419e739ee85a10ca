// AVX2 with FMA and F16C: six rows by one panel stay in twelve registers.
#include <immintrin.h>

#include "pairs.h"
#include "table.h"

namespace unmask {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8;
  static constexpr int kInt8Rows = 6;
  static constexpr int kInt8Columns = kPanel;
  static constexpr int kFloatRows = 3;

  static UNMASK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static UNMASK_INLINE Floats from_half(const Half* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  static UNMASK_INLINE void to_half(Floats v, Half* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  // As a float, because that broadcast is a little faster on Zen 3 than the integer one.
  static UNMASK_INLINE UnsignedShorts broadcast(const void* four_bytes) {
    float word;
    std::memcpy(&word, four_bytes, sizeof word);
    return (UnsignedShorts)_mm256_set1_ps(word);
  }

  static UNMASK_INLINE UnsignedShorts multiply_pairs(UnsignedShorts weights, UnsignedShorts codes) {
    return (UnsignedShorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes);
  }

  static UNMASK_INLINE Ints add_lanes(UnsignedShorts lanes, UnsignedShorts factors) {
    return (Ints)_mm256_madd_epi16((__m256i)lanes, (__m256i)factors);
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    PairProducts<Avx2>::multiply_group<Rows>(weights, x, stride, prefetcher, sums);
  }
};

}  // namespace

const Kernels kAvx2Kernels = kernel_table<Avx2>("avx2");

}  // namespace unmask
