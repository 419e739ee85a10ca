// Vector arithmetic written once for every register width.
//
// An instruction set is a struct `Isa` in an unnamed namespace, so that the linker can never hand its
// code to another CPU. It supplies:
//   Floats, Ints, kLanes      vector types, and UnsignedShorts of the same size
//   fma, from_half, to_half   the operations that plain operators cannot spell
//   multiply_group<Rows>      one group of a tile's kInt8Columns times a few rows, `stride` groups apart
//   kInt8Rows, kFloatRows     how many rows its registers hold
//   kInt8Columns              and how many columns: one panel's, or both
#pragma once

#include <cstring>
#include <utility>

#include "formats.h"

#define UNMASK_INLINE __attribute__((always_inline)) inline
#define UNMASK_UNROLL _Pragma("GCC unroll 32")
#define UNMASK_ROLLED _Pragma("GCC unroll 1")

namespace unmask {

template <class Isa>
struct Simd {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr float kMinusInfinity = -__builtin_inff();

  static UNMASK_INLINE Floats splat(float x) { return x - Floats{}; }

  static UNMASK_INLINE Floats load(const float* from) {
    Floats v;
    std::memcpy(&v, from, sizeof v);
    return v;
  }

  static UNMASK_INLINE Floats load(const Half* from) { return Isa::from_half(from); }

  static UNMASK_INLINE typename Isa::UnsignedShorts load_bytes(const uint8_t* from) {
    typename Isa::UnsignedShorts v;
    std::memcpy(&v, from, sizeof v);
    return v;
  }

  // Up to kLanes floats, padded with `fill`. Tails thus share their arithmetic with bodies.
  static UNMASK_INLINE Floats load_some(const float* from, int count, float fill = 0) {
    if (count >= kLanes) return load(from);
    Floats v = splat(fill);
    for (int i = 0; i < count; ++i) v[i] = from[i];
    return v;
  }

  static UNMASK_INLINE void store(Floats v, float* to) { std::memcpy(to, &v, sizeof v); }

  static UNMASK_INLINE void store(Floats v, Half* to) {
    const Floats limit = splat(65504);
    Isa::to_half(v > limit ? limit : v < -limit ? -limit : v, to);
  }

  static UNMASK_INLINE void store_some(Floats v, int count, float* to) {
    if (count >= kLanes) return store(v, to);
    for (int i = 0; i < count; ++i) to[i] = v[i];
  }

  static UNMASK_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

  // Exchanges lanes that are `Distance` apart.
  template <int Distance>
  static UNMASK_INLINE Floats swap(Floats v) {
    return swap_lanes<Distance>(v, std::make_index_sequence<kLanes>{});
  }

  // Leaves in each lane the sum of all lanes congruent to it modulo `Stride`.
  template <int Stride = 1>
  static UNMASK_INLINE Floats sum_lanes(Floats v) {
    if constexpr (Stride < kLanes) return sum_lanes<Stride * 2>(v + swap<Stride>(v));
    return v;
  }

  template <int Stride = 1>
  static UNMASK_INLINE Floats max_lanes(Floats v) {
    if constexpr (Stride < kLanes) return max_lanes<Stride * 2>(max(v, swap<Stride>(v)));
    return v;
  }

  // Adding 1.5 * 2^23 rounds to the nearest integer, which is then in the low bits.
  static constexpr float kRounder = 12582912.0f;

  // Within 3e-7 for x <= 60, and exactly zero below -60, which keeps denormals out of later sums.
  static UNMASK_INLINE Floats exp(Floats x) {
    const Floats shifted = Isa::fma(x, splat(1.44269504f), splat(kRounder));
    const Floats n = shifted - kRounder;
    const Floats r = Isa::fma(n, splat(2.12194440e-4f), Isa::fma(n, splat(-0.693359375f), x));
    Floats p = splat(1.0f / 720);
    p = Isa::fma(p, r, splat(1.0f / 120));
    p = Isa::fma(p, r, splat(1.0f / 24));
    p = Isa::fma(p, r, splat(1.0f / 6));
    p = Isa::fma(p, r, splat(0.5f));
    p = Isa::fma(p, r, splat(1));
    p = Isa::fma(p, r, splat(1));
    const Floats power_of_two = (Floats)((((Ints)shifted + 127) & 255) << 23);
    return x < splat(-60) ? Floats{} : p * power_of_two;
  }

  static UNMASK_INLINE Floats times_sigmoid(Floats y, Floats x) { return y / (1 + exp(-max(x, splat(-60)))); }
  static UNMASK_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

  // The tanh approximation, by way of 1 + tanh(z) = 2 * sigmoid(2 * z).
  static UNMASK_INLINE Floats gelu(Floats x) { return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); }

  // Calls body.operator()<Count>() for a count that is known only at run time.
  template <int Most, class Body>
  static UNMASK_INLINE void with_count(int count, Body body) {
    if constexpr (Most > 1) {
      if (count < Most) return with_count<Most - 1>(count, body);
    }
    body.template operator()<Most>();
  }

 private:
  template <int Distance, size_t... Lane>
  static UNMASK_INLINE Floats swap_lanes(Floats v, std::index_sequence<Lane...>) {
    return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
  }
};

}  // namespace unmask
