// AVX-512 without VNNI, as on Skylake servers: AVX2's arithmetic at twice the width.
#include "avx512.h"
#include "pairs.h"
#include "table.h"

namespace unmask {
namespace {

struct Avx512Bw : Avx512 {
  static UNMASK_INLINE UnsignedShorts broadcast(const void* four_bytes) {
    int32_t word;
    std::memcpy(&word, four_bytes, sizeof word);
    return (UnsignedShorts)_mm512_set1_epi32(word);
  }

  static UNMASK_INLINE UnsignedShorts multiply_pairs(UnsignedShorts weights, UnsignedShorts codes) {
    return (UnsignedShorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)codes);
  }

  static UNMASK_INLINE Ints add_lanes(UnsignedShorts lanes, UnsignedShorts factors) {
    return (Ints)_mm512_madd_epi16((__m512i)lanes, (__m512i)factors);
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    PairProducts<Avx512Bw>::multiply_group<Rows>(weights, x, stride, prefetcher, sums);
  }
};

}  // namespace

const Kernels kAvx512BwKernels = kernel_table<Avx512Bw>("avx512-bw");

}  // namespace unmask
