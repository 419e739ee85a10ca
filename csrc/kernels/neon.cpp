// Armv8.2 with the dot-product extension: four rows by one panel stay in sixteen registers.
#include <arm_neon.h>

#include "table.h"

namespace unmask {
namespace {

struct Neon {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kInt8Rows = 4;
  static constexpr int kInt8Columns = kPanel;
  static constexpr int kFloatRows = 3;

  static UNMASK_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static UNMASK_INLINE Floats from_half(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

  static UNMASK_INLINE void to_half(Floats v, Half* to) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

  // Four inputs, picked from `codes` by `Lane`, times 16 outputs.
  template <int Lane, int Rows>
  static UNMASK_INLINE void add_dots(auto weights, int line, const int8x16_t (&codes)[Rows], int32x4_t (&exact)[Rows][4]) {
    UNMASK_UNROLL for (int v = 0; v < 4; ++v) {
      // sdot wants both sides signed, and flipping the top bit removes the offset.
      const auto w = (int8x16_t)(weights.load(line + Lane, v * kLanes) ^ 0x8080);
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) exact[r][v] = vdotq_laneq_s32(exact[r][v], w, codes[r], Lane);
    }
  }

  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    int32x4_t exact[Rows][4] = {};
    for (int at = 0; at < kGroup; at += 16) {
      if (at % kRun == 0) prefetcher.step();
      int8x16_t codes[Rows];
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) codes[r] = vld1q_s8(x[r * stride].codes + at);
      add_dots<0>(weights, at / 4, codes, exact);
      add_dots<1>(weights, at / 4, codes, exact);
      add_dots<2>(weights, at / 4, codes, exact);
      add_dots<3>(weights, at / 4, codes, exact);
    }
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      UNMASK_UNROLL for (int v = 0; v < 4; ++v) {
        float* sum = sums + r * kTile + v * kLanes;
        vst1q_f32(sum, vfmaq_n_f32(vld1q_f32(sum), vcvtq_f32_s32(exact[r][v]), x[r * stride].scale));
      }
    }
  }
};

}  // namespace

const Kernels kNeonKernels = kernel_table<Neon>("neon-dot");

}  // namespace unmask
