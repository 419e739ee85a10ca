// One step of the gated delta rule, for one tile of a value head's matrix.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace unmask {

template <class Isa>
class DeltaKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = kTile / kLanes;

 public:
  // The query reads the old matrix, and the change is added to what it finds. So a draft's leaf writes no matrix.
  static void step(const DeltaStep& step) {
    const int depth = step.depth;
    const float *from = step.from, *key = step.key, *query = step.query;
    Floats recalled[kVectors] = {}, found[kVectors] = {}, change[kVectors];
    float overlap = 0;
    for (int i = 0; i < depth; ++i) {
      overlap += query[i] * key[i];
      __builtin_prefetch(from + (depth + i) * kTile);
      __builtin_prefetch(from + (depth + i) * kTile + kTile / 2);
      UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats line = S::load(from + i * kTile + v * kLanes);
        recalled[v] = Isa::fma(line, S::splat(key[i]), recalled[v]);
        found[v] = Isa::fma(line, S::splat(query[i]), found[v]);
      }
    }
    const Floats decay = S::splat(step.decay);
    UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
      change[v] = (S::load(step.values + v * kLanes) - recalled[v] * decay) * step.strength;
      S::store(Isa::fma(change[v], S::splat(overlap), found[v] * decay), step.values + v * kLanes);
    }
    float* to = step.to;
    for (int i = 0; to && i < depth; ++i) {
      const Floats share = S::splat(key[i]);
      UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = i * kTile + v * kLanes;
        S::store(Isa::fma(change[v], share, S::load(from + at) * decay), to + at);
      }
    }
  }
};

}  // namespace unmask
