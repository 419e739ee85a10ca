// The int8 product for x86 without VNNI. Bytes are multiplied in pairs, and sums stay in 16 bits for a whole run;
// formats.h says why that is exact.
#pragma once

#include "codes.h"

namespace unmask {

template <class Isa>
class PairProducts {
  using S = Simd<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::UnsignedShorts;

 public:
  // Covers two vectors of outputs.
  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    Ints earlier[Rows][2];  // the group's sums so far, so that it is scaled only once
    UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
      UNMASK_UNROLL for (int column = 0; column < Isa::kInt8Columns; column += kPanel) prefetcher.step();
      multiply_run<Rows>(weights, x, stride, run, earlier, sums);
    }
  }

 private:
  template <int Rows>
  static UNMASK_INLINE void multiply_run(auto weights, const Group* x, int stride, int run, Ints (&earlier)[Rows][2],
                                         float* sums) {
    Shorts lanes[Rows][2];
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      lanes[r][0] = lanes[r][1] = Isa::broadcast(x[r * stride].lane_starts[run]);
    }
    UNMASK_UNROLL for (int within = 0; within < kRunLines; ++within) {
      const int line = run * kRunLines + within;
      const Shorts first = weights.load(line, 0), second = weights.load(line, Isa::kLanes);
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        const Shorts codes = Isa::broadcast(x[r * stride].codes + 4 * line);
        lanes[r][0] += Isa::multiply_pairs(first, codes);
        lanes[r][1] += Isa::multiply_pairs(second, codes);
#ifdef __AVX2__  // the tests also emulate the vectors
        // Without this the compiler regroups the additions into a tree and spills it.
        asm volatile("" : "+v"(lanes[r][0]), "+v"(lanes[r][1]));
#endif
      }
    }
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats scale = S::splat(x[r * stride].scale);
      UNMASK_UNROLL for (int v = 0; v < 2; ++v) {
        Ints exact = Isa::add_pairs(lanes[r][v]);
        if (run > 0) exact += earlier[r][v];
        if (run < kRunsPerGroup - 1) {
          earlier[r][v] = exact;
          continue;
        }
        float* sum = sums + r * kTile + v * Isa::kLanes;
        S::store(Isa::fma(__builtin_convertvector(exact, Floats), scale, S::load(sum)), sum);
      }
    }
    asm volatile("" : : "r"(sums), "r"(earlier) : "memory");  // these belong in memory: no registers are left
  }
};

}  // namespace unmask
