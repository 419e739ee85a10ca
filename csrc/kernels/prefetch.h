// Ways to keep memory busy while a tile is multiplied.
//
// Kernels call step() once for each run of a panel. It has no branch, which would cost them their registers.
#pragma once

#include "simd.h"

namespace unmask {

// With little arithmetic between the loads, some CPUs follow the two panels faster by themselves.
struct NoPrefetcher {
  static constexpr bool kWaitsOnMemory = true;

  UNMASK_INLINE void before_last_group() {}
  UNMASK_INLINE void step() {}
};

// For a single sweep: one group ahead in both panels.
struct PanelPrefetcher {
  static constexpr bool kWaitsOnMemory = true;
  const uint8_t* next;
  const uint8_t* other;
  size_t panel_bytes;

  UNMASK_INLINE PanelPrefetcher(const uint8_t* tile, size_t bytes)
      : next(tile + kPanelGroupBytes), other(next + bytes), panel_bytes(bytes) {}

  // The streams move on to the next tile's panels.
  UNMASK_INLINE void before_last_group() {
    next += panel_bytes;
    other += panel_bytes;
  }

  UNMASK_INLINE void step() {
    UNMASK_UNROLL for (int at = 0; at < kPanelRunBytes; at += 64) __builtin_prefetch(next + at);
    const uint8_t* later = next + kPanelRunBytes;
    next = other;
    other = later;
  }
};

// For a single sweep of an int4 tile, whose bytes are read in order.
struct StreamPrefetcher {
  static constexpr bool kWaitsOnMemory = true;
  static constexpr int kDistance = 4096;
  static constexpr int kRunBytes = sizeof(Int4Group) / kRunsPerGroup;
  const uint8_t* reading;

  UNMASK_INLINE void before_last_group() {}

  UNMASK_INLINE void step() {
    UNMASK_UNROLL for (int at = 0; at < kRunBytes; at += 64) __builtin_prefetch(reading + kDistance + at);
    reading += kRunBytes;
  }
};

// For several sweeps, which share the fetching of what comes after their tile.
template <int Fetches>
struct SharedPrefetcher {
  static constexpr bool kWaitsOnMemory = false;
  const uint8_t* next;
  size_t stride;

  UNMASK_INLINE void before_last_group() {}

  UNMASK_INLINE void step() {
    UNMASK_UNROLL for (int i = 0; i < Fetches; ++i, next += stride) __builtin_prefetch(next);
  }
};

}  // namespace unmask
