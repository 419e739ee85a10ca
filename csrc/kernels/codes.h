// Reads one group of a quantised tile as int8 codes, whichever way they are stored.
//
// load(line, output) gives a vector of the line's outputs from that one on, with four inputs of each.
#pragma once

#include "simd.h"

namespace unmask {

constexpr int kLineBytes = 4 * kPanel;
constexpr int kLines = kGroup / 4;
constexpr int kRunLines = kRun / 4;

template <class Isa>
struct Int8Codes {
  using Shorts = typename Isa::UnsignedShorts;
  static constexpr bool kPanelsAlternate = false;
  const uint8_t* panel;
  size_t panel_bytes;

  UNMASK_INLINE Int8Codes from(int group, int column) const {
    return {panel + column / kPanel * panel_bytes + size_t{kPanelGroupBytes} * group, panel_bytes};
  }

  UNMASK_INLINE Shorts load(int line, int output) const {
    return Simd<Isa>::load_bytes(panel + output / kPanel * panel_bytes + line * kLineBytes + output % kPanel * 4);
  }
};

// The codes exist only in registers. Once a kernel is unrolled, the compiler shares the grids among its lines.
template <class Isa>
struct Int4Codes {
  using Shorts = typename Isa::UnsignedShorts;
  static constexpr bool kPanelsAlternate = true;
  const Int4Group* panel;

  UNMASK_INLINE Int4Codes from(int group, int column) const { return {panel + 2 * group + column / kPanel}; }

  UNMASK_INLINE Shorts load(int line, int output) const {
    return levels(line, output) * steps(output) + ((grids(output) & 0xff00) | bases(output));
  }

  UNMASK_INLINE Shorts levels(int line, int output) const {
    return bytes(offsetof(Int4Group, levels) + line / 2 * kLineBytes, output) >> line % 2 * 4 & 0x0f0f;
  }

  UNMASK_INLINE Shorts grids(int output) const { return bytes(offsetof(Int4Group, grids), output); }
  UNMASK_INLINE Shorts steps(int output) const { return grids(output) & 0xff; }
  UNMASK_INLINE Shorts bases(int output) const { return grids(output) >> 8; }

  UNMASK_INLINE Shorts bytes(size_t offset, int output) const {
    const auto* group = reinterpret_cast<const uint8_t*>(panel + output / kPanel);
    return Simd<Isa>::load_bytes(group + offset + output % kPanel * 4);
  }
};

}  // namespace unmask
