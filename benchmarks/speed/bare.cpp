// What a core can do with nothing in its way: read memory, and multiply bytes. Compiled for the CPU at hand.
#include <cstddef>
#include <cstdint>
#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(__AVX512VNNI__)
using Vector = __m512i;
#define MULTIPLY_ADD(sum, a) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(a))
#elif defined(__AVX2__)
using Vector = __m256i;
#define MULTIPLY_ADD(sum, a) asm volatile("vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(a) : "ymm15")
#else
using Vector = int32x4_t;
#define MULTIPLY_ADD(sum, a) asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(a))
#endif

extern "C" void read_bytes(const uint8_t* bytes, size_t count) {
  for (size_t at = 0; at < count; at += 64) {
    __builtin_prefetch(bytes + at + 4096);
    asm volatile("" : : "r"(bytes[at]));
  }
}

extern "C" void multiply_bytes(size_t count) {
  constexpr int kChains = 12;  // enough to hide an instruction's latency
  Vector sums[kChains] = {}, bytes = {};
  for (size_t done = 0; done < count; done += kChains * sizeof(Vector)) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) MULTIPLY_ADD(sums[chain], bytes);
  }
}
