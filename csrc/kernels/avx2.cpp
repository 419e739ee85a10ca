// AVX2 with FMA and F16C. Sums stay in 16 bits for a whole run; formats.h says why that is exact.
#include <immintrin.h>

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
  static constexpr int kLeastSweeps = 1;
  static constexpr int kFloatRows = 3;

  static UNMASK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static UNMASK_INLINE Floats from_half(const Half* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  static UNMASK_INLINE void to_half(Floats v, Half* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  // As a float, because that broadcast is a little faster on Zen 3 than the integer one.
  static UNMASK_INLINE __m256i broadcast(const void* four_bytes) {
    float word;
    std::memcpy(&word, four_bytes, sizeof word);
    return _mm256_castps_si256(_mm256_set1_ps(word));
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_group(const uint8_t* weights, size_t, const Group* x, int stride, auto& prefetcher,
                                           float* sums) {
    __m256i earlier[Rows][2];  // the group's sums so far, so that it is scaled only once
    UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
      prefetcher.step();
      const auto* codes = reinterpret_cast<const __m256i*>(weights + run * kPanelRunBytes);
      multiply_run<Rows>(codes, x, stride, run, earlier, sums);
    }
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_run(const __m256i* weights, const Group* x, int stride, int run,
                                         __m256i (&earlier)[Rows][2], float* sums) {
    __m256i lanes[Rows][2];
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) lanes[r][0] = lanes[r][1] = broadcast(x[r * stride].lane_starts[run]);
    UNMASK_UNROLL for (int at = 0; at < kRun; at += 4, weights += 2) {
      const __m256i low = _mm256_loadu_si256(weights), high = _mm256_loadu_si256(weights + 1);
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m256i codes = broadcast(x[r * stride].codes + run * kRun + at);
        lanes[r][0] = _mm256_add_epi16(lanes[r][0], _mm256_maddubs_epi16(low, codes));
        lanes[r][1] = _mm256_add_epi16(lanes[r][1], _mm256_maddubs_epi16(high, codes));
        // Without this the compiler regroups the additions into a tree and spills it.
        asm volatile("" : "+x"(lanes[r][0]), "+x"(lanes[r][1]));
      }
    }
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256 scale = _mm256_set1_ps(x[r * stride].scale);
      UNMASK_UNROLL for (int half = 0; half < 2; ++half) {
        __m256i exact = _mm256_madd_epi16(lanes[r][half], _mm256_set1_epi16(1));
        if (run > 0) exact = _mm256_add_epi32(exact, earlier[r][half]);
        if (run < kRunsPerGroup - 1) {
          earlier[r][half] = exact;
          continue;
        }
        float* sum = sums + r * kTile + half * kLanes;
        _mm256_store_ps(sum, _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact), scale, _mm256_load_ps(sum)));
      }
    }
    asm volatile("" : : "r"(sums), "r"(earlier) : "memory");  // these belong in memory: no registers are left
  }
};

}  // namespace

const Kernels kAvx2Kernels = kernel_table<Avx2>("avx2");

}  // namespace unmask
