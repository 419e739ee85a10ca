// Rotates rows of weights and of activations, and rounds them to the codes that formats.h describes.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace unmask {

template <class Isa>
class Quantiser {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = kGroup / kLanes;
  static constexpr int kRunVectors = kRun / kLanes;

 public:
  static void quantise_activations(const float* x, int count, Group* out) {
    // A group is one long chain of dependent steps. Each step is taken for several groups, so that they overlap.
    constexpr int kAtOnce = 16;
    Floats v[kAtOnce][kVectors];
    for (; count > 0; x += kAtOnce * kGroup, count -= kAtOnce * kGroup, out += kAtOnce) {
      const int groups = count < kAtOnce * kGroup ? pieces(count, kGroup) : kAtOnce;
      for (int g = 0; g < groups; ++g) rotate(x + g * kGroup, count - g * kGroup, v[g]);
      for (int g = 0; g < groups; ++g) out[g].scale = smallest_scale(v[g], kActivationLimits);
      for (int g = 0; g < groups; ++g) encode(v[g], out[g].scale, out[g].codes);
      for (int g = 0; g < groups; ++g) write_starts(v[g], out[g]);
    }
  }

  static float quantise_weights(const float* w, int count, Format format, uint8_t* tile, int column) {
    Floats v[kVectors];
    float scale = 0;
    for (int at = 0; at < count; at += kGroup) {
      rotate(w + at, count - at, v);
      const float needed = smallest_scale(v, kWeightLimits);
      if (needed > scale || needed != needed) scale = needed;  // a NaN lives on in the scale
    }
    if (format == Format::kInt4) scale *= 1.04f;  // room for codes that the coarser rounding lengthens

    const int groups = pieces(count, kGroup), panel = column / kPanel, output = column % kPanel;
    for (int group = 0; group < groups; ++group) {
      rotate(w + group * kGroup, count - group * kGroup, v);
      if (format == Format::kInt4) {
        write_int4(v, scale, reinterpret_cast<Int4Group*>(tile)[2 * group + panel], output);
      } else {
        write_int8(v, scale, tile + (panel * groups + group) * kPanelGroupBytes + output * 4);
      }
    }
    return scale / kGroup;  // each side's unnormalised rotation lengthened it by sqrt(kGroup)
  }

 private:
  // Both grids of a group: each element holds its own lane's.
  struct Grids {
    Floats step;
    Floats base;
  };

  static UNMASK_INLINE void write_starts(const Floats* codes, Group& to) {
    to.start = to.lane_sums[0] = to.lane_sums[1] = 0;
    UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
      const Floats sums = lane_sums(codes + run * kRunVectors);
      for (int lane = 0; lane < 2; ++lane) {
        const auto sum = static_cast<int16_t>(sums[2 * lane]);
        to.lane_sums[lane] += sum;
        to.lane_starts[run][lane] = static_cast<int16_t>(-kCodeOffset * sum);
        to.start -= kCodeOffset * sum;
      }
    }
  }

  static UNMASK_INLINE void write_int8(Floats* v, float scale, uint8_t* to) {
    int8_t codes[kGroup];
    encode(v, scale, codes);
    for (int i = 0; i < kGroup; i += 4, to += kPanel * 4) {
      for (int j = 0; j < 4; ++j) to[j] = static_cast<uint8_t>(codes[i + j] + kCodeOffset);
    }
  }

  static void write_int4(const Floats* v, float scale, Int4Group& to, int output) {
    Floats wanted[kVectors], levels[kVectors], codes[kVectors];
    Grids grids;
    // The int8 kernels will multiply these codes, so the rare group that outgrows their limits must shrink.
    float inverse = scale > 0 ? 1 / scale : 0;
    do {
      for (int i = 0; i < kVectors; ++i) wanted[i] = inverse > 0 ? v[i] * inverse : Floats{};
      grids = closest_grids(wanted);
      for (int i = 0; i < kVectors; ++i) {
        levels[i] = nearest_level((wanted[i] - grids.base) / grids.step);
        codes[i] = Isa::fma(levels[i], grids.step, grids.base);
      }
      inverse *= 0.98f;
    } while (smallest_scale(codes, kWeightLimits) > 1);

    for (int lane = 0; lane < 2; ++lane) {
      to.grids[output][lane] = {static_cast<uint8_t>(grids.step[2 * lane]),
                                static_cast<uint8_t>(grids.base[2 * lane] + kCodeOffset)};
    }
    int8_t nibbles[kGroup];
    encode(levels, 1, nibbles);
    for (int i = 0; i < kGroup; i += 8) {
      for (int j = 0; j < 4; ++j) to.levels[i / 8][output][j] = nibbles[i + j] | nibbles[i + 4 + j] << 4;
    }
  }

  // Tries the steps that about span a lane's values, each at several offsets, for the least squared error.
  static UNMASK_INLINE Grids closest_grids(const Floats* wanted) {
    Floats above = wanted[0], below = -wanted[0];
    UNMASK_UNROLL for (int i = 1; i < kVectors; ++i) {
      above = S::max(above, wanted[i]);
      below = S::max(below, -wanted[i]);
    }
    above = max_by_lane(above);
    below = max_by_lane(below);

    Grids best{};
    Floats least = S::splat(__builtin_inff());
    for (int longer = -1; longer <= 1; ++longer) {
      const Floats step = clamp(rounded((above + below) / (kTopLevel + 0.5f)) + 1.0f * longer, 1, kLongestStep);
      const Floats inverse = 1 / step;
      for (int offset = -3; offset <= 3; ++offset) {
        const Floats centred = (above - below) / 2 + step * (offset / 7.0f - kTopLevel / 2.0f);
        const Floats base = clamp(rounded(centred), -kCodeOffset, kCodeOffset - 1);
        Floats error{};
        UNMASK_UNROLL for (int i = 0; i < kVectors; ++i) {
          const Floats level = Isa::fma(wanted[i], inverse, -base * inverse), miss = level - nearest_level(level);
          error = Isa::fma(miss, miss, error);
        }
        error = sum_by_lane(error) * step * step;
        best = {error < least ? step : best.step, error < least ? base : best.base};
        least = error < least ? error : least;
      }
    }
    return best;
  }

  static UNMASK_INLINE Floats rounded(Floats v) { return v + S::kRounder - S::kRounder; }

  static UNMASK_INLINE Floats clamp(Floats v, float low, float high) {
    v = S::max(v, S::splat(low));
    return v < high ? v : S::splat(high);
  }

  static UNMASK_INLINE Floats nearest_level(Floats level) { return rounded(clamp(level, 0, kTopLevel)); }

  template <int Distance = 1>
  static UNMASK_INLINE Floats rotate_lanes(Floats v) {
    if constexpr (Distance < kLanes) {
      Floats sign;
      UNMASK_UNROLL for (int lane = 0; lane < kLanes; ++lane) sign[lane] = lane & Distance ? -1 : 1;
      return rotate_lanes<Distance * 2>(Isa::fma(v, sign, S::template swap<Distance>(v)));
    }
    return v;
  }

  // The fast Hadamard transform of one group. It spreads outliers and preserves dot products.
  static UNMASK_INLINE void rotate(const float* x, int count, Floats* v) {
    float padded[kGroup];
    if (count < kGroup) {
      for (int i = 0; i < kGroup; ++i) padded[i] = i < count ? x[i] : 0;
      x = padded;
    }
    UNMASK_UNROLL for (int i = 0; i < kVectors; ++i) v[i] = rotate_lanes(S::load(x + i * kLanes));
    UNMASK_UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      UNMASK_UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats a = v[i], b = v[i + distance];
        v[i] = a + b;
        v[i + distance] = a - b;
      }
    }
  }

  static UNMASK_INLINE Floats sum_by_lane(Floats v) { return S::template sum_lanes<4>(v + S::template swap<1>(v)); }

  static UNMASK_INLINE Floats max_by_lane(Floats v) {
    return S::template max_lanes<4>(S::max(v, S::template swap<1>(v)));
  }

  // Each element receives the sum over its lane of a run: elements 0 and 2 hold the two.
  static UNMASK_INLINE Floats lane_sums(const Floats* run) {
    Floats sums = run[0];
    UNMASK_UNROLL for (int i = 1; i < kRunVectors; ++i) sums += run[i];
    return sum_by_lane(sums);
  }

  static UNMASK_INLINE float smallest_scale(const Floats* v, CodeLimits limits) {
    Floats squares[kVectors], pair{}, lane{};
    UNMASK_UNROLL for (int i = 0; i < kVectors; ++i) {
      squares[i] = v[i] * v[i];
      pair = S::max(pair, squares[i] + S::template swap<1>(squares[i]));
    }
    UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
      lane = S::max(lane, lane_sums(squares + run * kRunVectors));
    }
    // Rounding n codes can lengthen them by sqrt(n) / 2.
    const float pair_room = limits.pair - 0.72f;
    const float lane_room = limits.lane - __builtin_sqrtf(kRun / 2) * 0.51f;
    const Floats needed = S::max(pair * (1 / (pair_room * pair_room)), lane * (1 / (lane_room * lane_room)));
    const float squared = S::max_lanes(needed)[0];
    return squared < 1e-36f ? 0 : __builtin_sqrtf(squared);  // denormal squares would void the bounds
  }

  // Leaves the codes in `v` as well.
  static UNMASK_INLINE void encode(Floats* v, float scale, int8_t* codes) {
    const float inverse = scale > 0 ? 1 / scale : 0;
    int32_t bits[kGroup];
    UNMASK_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Floats shifted = v[i] * inverse + S::kRounder;
      std::memcpy(bits + i * kLanes, &shifted, sizeof shifted);
      v[i] = shifted == shifted ? shifted - S::kRounder : Floats{};  // a NaN lives on in the scale
    }
    for (int i = 0; i < kGroup; ++i) codes[i] = static_cast<int8_t>(bits[i]);
  }
};

}  // namespace unmask
