// AVX-512 with VNNI, which multiplies bytes and adds them in one instruction.
#include "avx512.h"
#include "table.h"

namespace unmask {
namespace {

struct Avx512Vnni : Avx512 {
  // In assembly, because compilers copy the accumulator round the intrinsic.
  static UNMASK_INLINE void add_dot(__m512i& sum, __m512i weights, __m512i codes) {
#ifdef __AVX512VNNI__
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
#else  // the tests emulate this file on other CPUs
    sum = _mm512_dpbusd_epi32(sum, weights, codes);
#endif
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    __m512i exact[Rows][2];
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) exact[r][0] = exact[r][1] = _mm512_set1_epi32(x[r * stride].start);
    UNMASK_UNROLL for (int at = 0; at < kGroup; at += 4) {
      if (at % (kRun / 2) == 0) prefetcher.step();
      const auto first = (__m512i)weights.load(at / 4, 0), second = (__m512i)weights.load(at / 4, kPanel);
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        int32_t word;
        std::memcpy(&word, x[r * stride].codes + at, sizeof word);
        const __m512i codes = _mm512_set1_epi32(word);
        add_dot(exact[r][0], first, codes);
        add_dot(exact[r][1], second, codes);
      }
    }
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m512 scale = _mm512_set1_ps(x[r * stride].scale);
      UNMASK_UNROLL for (int panel = 0; panel < 2; ++panel) {
        float* sum = sums + r * kTile + panel * kPanel;
        _mm512_store_ps(sum, _mm512_fmadd_ps(_mm512_cvtepi32_ps(exact[r][panel]), scale, _mm512_load_ps(sum)));
      }
    }
  }
};

}  // namespace

const Kernels kAvx512VnniKernels = kernel_table<Avx512Vnni>("avx512-vnni");

}  // namespace unmask
