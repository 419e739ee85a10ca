// The quantised product for x86 without VNNI. Bytes are multiplied in pairs, and sums stay in 16 bits for a whole run,
// or in int4 for a whole group; formats.h says why that is exact.
#pragma once

#include "codes.h"

namespace unmask {

// Each product covers two vectors of outputs.
template <class Isa>
class PairProducts {
  using S = Simd<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::UnsignedShorts;

 public:
  template <int Rows>
  static UNMASK_INLINE void multiply_group(Int8Codes<Isa> weights, const Group* x, int stride, auto& prefetcher,
                                           float* sums) {
    Ints earlier[Rows][2];  // the group's sums so far, so that it is scaled only once
    UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
      fetch_run(prefetcher);
      Shorts lanes[Rows][2];
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        lanes[r][0] = lanes[r][1] = Isa::broadcast(x[r * stride].lane_starts[run]);
      }
      UNMASK_UNROLL for (int line = run * kRunLines; line < (run + 1) * kRunLines; ++line) {
        add_line(weights.load(line, 0), weights.load(line, Isa::kLanes), x, stride, line, lanes);
      }
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats scale = S::splat(x[r * stride].scale);
        UNMASK_UNROLL for (int v = 0; v < 2; ++v) {
          Ints exact = Isa::add_lanes(lanes[r][v], Shorts{} + 1);
          if (run > 0) exact += earlier[r][v];
          if (run < kRunsPerGroup - 1) {
            earlier[r][v] = exact;
          } else {
            add_scaled(exact, scale, sums + r * kTile + v * Isa::kLanes);
          }
        }
      }
      asm volatile("" : : "r"(sums), "r"(earlier) : "memory");  // these belong in memory: no registers are left
    }
  }

  // A lane has one grid, so the bare levels are multiplied, and the grid is applied once to their sum.
  template <int Rows>
  static UNMASK_INLINE void multiply_group(Int4Codes<Isa> weights, const Group* x, int stride, auto& prefetcher,
                                           float* sums) {
    Shorts lanes[Rows][2] = {};
    UNMASK_UNROLL for (int line = 0; line < kLines; ++line) {
      if (line % kRunLines == 0) fetch_run(prefetcher);
      add_line(weights.levels(line, 0), weights.levels(line, Isa::kLanes), x, stride, line, lanes);
    }
    UNMASK_UNROLL for (int v = 0; v < 2; ++v) {
      const Shorts steps = weights.steps(v * Isa::kLanes), bases = weights.bases(v * Isa::kLanes) - kCodeOffset;
      UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
        const Group& row = x[r * stride];
        const Ints exact = Isa::add_lanes(lanes[r][v], steps) + Isa::add_lanes(Isa::broadcast(row.lane_sums), bases);
        add_scaled(exact, S::splat(row.scale), sums + r * kTile + v * Isa::kLanes);
      }
    }
    asm volatile("" : : "r"(sums) : "memory");
  }

 private:
  static UNMASK_INLINE void fetch_run(auto& prefetcher) {
    UNMASK_UNROLL for (int column = 0; column < Isa::kInt8Columns; column += kPanel) prefetcher.step();
  }

  template <int Rows>
  static UNMASK_INLINE void add_line(Shorts first, Shorts second, const Group* x, int stride, int line,
                                     Shorts (&lanes)[Rows][2]) {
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

  static UNMASK_INLINE void add_scaled(Ints exact, Floats scale, float* sum) {
    S::store(Isa::fma(__builtin_convertvector(exact, Floats), scale, S::load(sum)), sum);
  }
};

}  // namespace unmask
