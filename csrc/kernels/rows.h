// Work on one row at a time: norms, rotation, quantisation and softmax sums.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace unmask {

template <class Isa>
class RowKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = kGroup / kLanes;
  static constexpr int kRunVectors = kRun / kLanes;

 public:
  static void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats v = S::load_some(x + i, count - i);
      squares = Isa::fma(v, v, squares);
    }
    const float scale = 1 / __builtin_sqrtf(S::sum_lanes(squares)[0] / count + eps);
    for (int i = 0; i < count; ++i) out[i] = x[i] * scale * weight[i];
  }

  static void quantise_activations(const float* x, int count, Group* out) {
    for (int at = 0; at < count; at += kGroup, ++out) {
      Floats v[kVectors];
      rotate(x + at, count - at, v);
      out->scale = smallest_scale(v, kActivationLimits);
      encode(v, out->scale, out->codes);
      out->start = 0;
      UNMASK_UNROLL for (int run = 0; run < kRunsPerGroup; ++run) {
        const Floats sums = lane_sums(v + run * kRunVectors);
        for (int lane = 0; lane < 2; ++lane) {
          const int32_t start = -kCodeOffset * static_cast<int32_t>(sums[2 * lane]);
          out->lane_starts[run][lane] = static_cast<int16_t>(start);
          out->start += start;
        }
      }
    }
  }

  static float quantise_weights(const float* w, int count, uint8_t* tile, int column) {
    Floats v[kVectors];
    float scale = 0;
    for (int at = 0; at < count; at += kGroup) {
      rotate(w + at, count - at, v);
      const float needed = smallest_scale(v, kWeightLimits);
      if (needed > scale) scale = needed;
    }
    uint8_t* to = tile + column / kPanel * pieces(count, kGroup) * kPanelGroupBytes + column % kPanel * 4;
    for (int at = 0; at < count; at += kGroup) {
      int8_t codes[kGroup];
      rotate(w + at, count - at, v);
      encode(v, scale, codes);
      for (int i = 0; i < kGroup; i += 4, to += kPanel * 4) {
        for (int j = 0; j < 4; ++j) to[j] = static_cast<uint8_t>(codes[i + j] + kCodeOffset);
      }
    }
    return scale / kGroup;  // each side's unnormalised rotation lengthened it by sqrt(kGroup)
  }

  static float largest(const float* x, int count) {
    Floats best = S::splat(S::kMinusInfinity);
    for (int i = 0; i < count; i += kLanes) best = S::max(S::load_some(x + i, count - i, S::kMinusInfinity), best);
    return S::max_lanes(best)[0];
  }

  static SoftmaxSums softmax_sums(const float* logits, int count, float largest, float sharpness) {
    Floats total{}, weighted{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats z = (S::load_some(logits + i, count - i, S::kMinusInfinity) - largest) * sharpness;
      const Floats e = S::exp(z);
      total += e;
      weighted = Isa::fma(S::max(z, S::splat(-100)), e, weighted);  // the clamp avoids -inf * 0
    }
    return {S::sum_lanes(total)[0], S::sum_lanes(weighted)[0]};
  }

 private:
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

  // Elements 0 and 2 of the result are the sums over a run's two lanes.
  static UNMASK_INLINE Floats lane_sums(const Floats* run) {
    Floats sums = run[0];
    UNMASK_UNROLL for (int i = 1; i < kRunVectors; ++i) sums += run[i];
    return S::template sum_lanes<4>(sums + S::template swap<1>(sums));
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
