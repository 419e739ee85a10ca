// Asks the CPU and the operating system which kernels may run.
#include <array>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>
#endif

namespace unmask {
namespace {

using KernelList = std::array<const Kernels*, 5>;

#if defined(__x86_64__)

constexpr bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

KernelList detect() {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return {&kPortableKernels};
  unsigned saved;  // the registers that the operating system preserves
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) || !has_all(saved, 0x06)) {
    return {&kPortableKernels};
  }
  if (!has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) || !has_all(saved, 0xe0)) {
    return {&kAvx2Kernels, &kPortableKernels};
  }
  if (!has_all(c, bit_AVX512VNNI)) return {&kAvx512BwKernels, &kAvx2Kernels, &kPortableKernels};
  return {&kAvx512VnniKernels, &kAvx512BwKernels, &kAvx2Kernels, &kPortableKernels};
}

#elif defined(__aarch64__)

bool has_dot_product() {
#if defined(__APPLE__)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#else
  return false;
#endif
}

KernelList detect() {
  return has_dot_product() ? KernelList{&kNeonKernels, &kPortableKernels} : KernelList{&kPortableKernels};
}

#else

KernelList detect() { return {&kPortableKernels}; }

#endif

}  // namespace

const Kernels* const* supported_kernels() {
  static const KernelList list = detect();
  return list.data();
}

}  // namespace unmask
