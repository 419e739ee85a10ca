// For any CPU: no intrinsics, only what the compiler makes of 16-byte vectors.
#include "table.h"

namespace unmask {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Halves = Half __attribute__((vector_size(8)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kInt8Rows = 2;
  static constexpr int kInt8Columns = kPanel;
  static constexpr int kFloatRows = 1;

  static UNMASK_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // The two exponent biases differ by 112. The cache holds no infinity, so none is handled.
  static UNMASK_INLINE Floats from_half(const Half* from) {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    const Words bits = __builtin_convertvector(halves, Words);
    return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
  }

  static UNMASK_INLINE void to_half(Floats v, Half* to) {
    const Words magnitude = (Words)v & 0x7fffffff;
    const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words denormal = (Words)((Floats)magnitude + 0.5f) & 0x7ff;  // 0.5f's last place is 2^-24
    const Words bits = ((Words)v >> 16 & 0x8000) | (magnitude < 113u << 23 ? denormal : normal);
    const Halves halves = __builtin_convertvector(bits, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }

  // The AVX2 kernel's 16-bit lanes, four outputs at a time.
  template <int Rows>
  static UNMASK_INLINE void multiply_group(auto weights, const Group* x, int stride, auto& prefetcher, float* sums) {
    for (int run = 0; run < kRunsPerGroup; ++run) {
      prefetcher.step();
      for (int r = 0; r < Rows; ++r) multiply_run(weights, x[r * stride], run, sums + r * kTile);
    }
  }

  static UNMASK_INLINE UnsignedShorts broadcast(const void* four_bytes) {
    uint32_t word;
    std::memcpy(&word, four_bytes, sizeof word);
    return (UnsignedShorts)(Words{} + word);
  }

  static UNMASK_INLINE void multiply_run(auto weights, const Group& x, int run, float* sums) {
    UnsignedShorts lanes[4];
    for (UnsignedShorts& lane : lanes) lane = broadcast(x.lane_starts[run]);
    for (int line = run * kRunLines; line < (run + 1) * kRunLines; ++line) {
      const UnsignedShorts codes = broadcast(x.codes + 4 * line);
      const auto even = (UnsignedShorts)((Shorts)(codes << 8) >> 8), odd = (UnsignedShorts)((Shorts)codes >> 8);
      UNMASK_UNROLL for (int v = 0; v < 4; ++v) {
        const UnsignedShorts w = weights.load(line, v * kLanes);
        lanes[v] += (w & 255) * even + (w >> 8) * odd;
      }
    }
    UNMASK_UNROLL for (int v = 0; v < 4; ++v) {
      const Ints exact = ((Ints)((Words)lanes[v] << 16) >> 16) + ((Ints)lanes[v] >> 16);
      const Floats sum = __builtin_convertvector(exact, Floats) * x.scale;
      for (int i = 0; i < kLanes; ++i) sums[v * kLanes + i] += sum[i];
    }
  }
};

}  // namespace

const Kernels kPortableKernels = kernel_table<Portable>("portable");

}  // namespace unmask
