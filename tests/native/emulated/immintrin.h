// The intrinsics of the AVX-512 kernels in plain C++, so that their logic is tested on any x86 CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m256i = _Float16 __attribute__((vector_size(32)));
using SignedShorts = int16_t __attribute__((vector_size(64)));
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

template <class Vector>
Vector loaded(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void require_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 64) __builtin_trap();
}

inline __m256i _mm256_loadu_si256(const void* from) { return loaded<__m256i>(from); }
inline __m512i _mm512_loadu_si512(const void* from) { return loaded<__m512i>(from); }
inline __m512 _mm512_load_ps(const void* from) { return require_aligned(from), loaded<__m512>(from); }
inline void _mm256_storeu_si256(void* to, __m256i v) { std::memcpy(to, &v, sizeof v); }
inline void _mm512_store_ps(void* to, __m512 v) { require_aligned(to), std::memcpy(to, &v, sizeof v); }
inline __m512i _mm512_set1_epi32(int x) { return __m512i{} + x; }
inline __m512i _mm512_set1_epi16(int16_t x) { return (__m512i)(SignedShorts{} + x); }
inline __m512 _mm512_set1_ps(float x) { return x - __m512{}; }
inline __m512 _mm512_cvtepi32_ps(__m512i v) { return __builtin_convertvector(v, __m512); }
inline __m512 _mm512_cvtph_ps(__m256i v) { return __builtin_convertvector(v, __m512); }
inline __m256i _mm512_cvtps_ph(__m512 v, int) { return __builtin_convertvector(v, __m256i); }

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  for (int i = 0; i < 64; ++i) {
    const int shift = i % 4 * 8;
    sums[i / 4] += uint8_t(unsigned_bytes[i / 4] >> shift) * int8_t(signed_bytes[i / 4] >> shift);
  }
  return sums;
}

inline __m512i _mm512_maddubs_epi16(__m512i unsigned_bytes, __m512i signed_bytes) {
  const auto* a = reinterpret_cast<const uint8_t*>(&unsigned_bytes);
  const auto* b = reinterpret_cast<const int8_t*>(&signed_bytes);
  SignedShorts sums;
  for (int i = 0; i < 32; ++i, a += 2, b += 2) sums[i] = std::clamp(a[0] * b[0] + a[1] * b[1], INT16_MIN, INT16_MAX);
  return (__m512i)sums;
}

inline __m512i _mm512_madd_epi16(__m512i first, __m512i second) {
  const SignedShorts a = (SignedShorts)first, b = (SignedShorts)second;
  __m512i sums;
  for (int i = 0; i < 16; ++i) sums[i] = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  return sums;
}
