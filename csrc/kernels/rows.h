// Work on one row at a time: norms, gates and softmax sums.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace unmask {

template <class Isa>
class RowKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;

 public:
  // The weight may be null.
  static void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
    Floats squares{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats v = S::load_some(x + i, count - i);
      squares = Isa::fma(v, v, squares);
    }
    const float scale = 1 / __builtin_sqrtf(S::sum_lanes(squares)[0] / count + eps);
    if (weight) {
      for (int i = 0; i < count; ++i) out[i] = x[i] * scale * weight[i];
    } else {
      for (int i = 0; i < count; ++i) out[i] = x[i] * scale;
    }
  }

  static void gate(Activation activation, const float* gates, int count, float* x) {
    for (int i = 0; i < count; i += kLanes) {
      const Floats g = S::load_some(gates + i, count - i), y = S::load_some(x + i, count - i);
      const Floats gated = activation == Activation::kSigmoid ? S::times_sigmoid(y, g)
                           : activation == Activation::kSilu  ? y * S::silu(g)
                                                              : y * S::gelu(g);
      S::store_some(gated, count - i, x + i);
    }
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
};

}  // namespace unmask
