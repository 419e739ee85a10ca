// One tile of a matrix times any number of rows. The tile is read from memory once.
#pragma once

#include "codes.h"
#include "kernels.h"
#include "prefetch.h"
#include "simd.h"

namespace unmask {

template <class Isa>
class ProductKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kVectors = kTile / kLanes;
  static constexpr int kInt4Ahead = 2048;  // bytes

 public:
  static void multiply(const Product& product, int tile) {
    if (product.format == Format::kInt8) return multiply_int8(product, tile);
    product.format == Format::kInt4 ? multiply_int4(product, tile) : multiply_float(product, tile);
  }

  // out[row][0..32) (+)= the sum over i < depth, in that order, of x[row][i] * tile[i][0..32).
  // Float matrices, attention scores and attention values are all this product. `next` is a tile to come.
  template <bool Add, class Element>
  static UNMASK_INLINE void accumulate(const Element* tile, const Element* next, int depth, const float* x,
                                       size_t x_stride, int rows, float* out, size_t out_stride) {
    for (int row = 0; row < rows; row += Isa::kFloatRows) {
      S::template with_count<Isa::kFloatRows>(rows - row, [&]<int Rows>() {
        accumulate_rows<Add, Rows>(tile, next, depth, x + row * x_stride, x_stride, out + row * out_stride, out_stride);
      });
    }
  }

 private:
  static UNMASK_INLINE int least(int a, int b) { return a < b ? a : b; }
  static UNMASK_INLINE int most(int a, int b) { return a > b ? a : b; }

  template <bool Add, int Rows, class Element>
  static UNMASK_INLINE void accumulate_rows(const Element* tile, const Element* next, int depth, const float* x,
                                            size_t x_stride, float* out, size_t out_stride) {
    Floats sums[Rows][kVectors];
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Add ? S::load(out + r * out_stride + v * kLanes) : Floats{};
      }
    }
    for (int i = 0; i < depth; ++i, tile += kTile, next += kTile) {
      __builtin_prefetch(next);
      UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats column = S::load(tile + v * kLanes);
        UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = Isa::fma(column, S::splat(x[r * x_stride + i]), sums[r][v]);
        }
      }
    }
    UNMASK_UNROLL for (int r = 0; r < Rows; ++r) {
      UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) S::store(sums[r][v], out + r * out_stride + v * kLanes);
    }
  }

  static void multiply_int8(const Product& product, int tile) {
    const size_t panel_bytes = size_t{kPanel} * round_up(product.inputs, kGroup);
    const uint8_t* weights = static_cast<const uint8_t*>(product.tiles) + 2 * panel_bytes * tile;
    const Int8Codes<Isa> codes{weights, panel_bytes};
    int sweeps = pieces(product.rows, Isa::kInt8Rows);
    if (product.schedule == Schedule::kUnaided) return sweep_rows(product, tile, sweeps, codes, NoPrefetcher{});
    if (product.rows == 1 || (product.schedule == Schedule::kAhead && sweeps == 1)) {
      return sweep_rows(product, tile, 1, codes, PanelPrefetcher(weights, panel_bytes));
    }
    sweeps = most(sweeps, 2);
    const uint8_t* next_tile = weights + 2 * panel_bytes;
    const size_t share = pieces(kPanelRunBytes, sweeps);
    if (share <= 64) return sweep_rows(product, tile, sweeps, codes, SharedPrefetcher<1>{next_tile, share});
    sweep_rows(product, tile, sweeps, codes, SharedPrefetcher<4>{next_tile, (share + 3) / 4});
  }

  static void multiply_int4(const Product& product, int tile) {
    const size_t groups = pieces(product.inputs, kGroup);
    const Int4Codes<Isa> codes{static_cast<const Int4Group*>(product.tiles) + 2 * groups * tile};
    if (product.schedule == Schedule::kExpanded) return multiply_expanded(product, tile, codes);
    const auto* weights = reinterpret_cast<const uint8_t*>(codes.panel);
    const int sweeps = pieces(product.rows, Isa::kInt8Rows);
    if (sweeps == 1) return sweep_rows(product, tile, 1, codes, StreamPrefetcher{weights});
    const uint8_t* next_tile = weights + groups * group_bytes(Format::kInt4);
    sweep_rows(product, tile, sweeps, codes, int4_prefetcher(next_tile, sweeps));
  }

  // Two or more sweeps together fetch as many bytes from `next` as they read. One alone skips no cache line.
  static UNMASK_INLINE auto int4_prefetcher(const uint8_t* next, int sweeps) {
    constexpr int kFetches = 3;
    const size_t stride = least(pieces(StreamPrefetcher::kRunBytes, kFetches * sweeps), 64);
    return SharedPrefetcher<kFetches>{next, stride};
  }

  template <int Rows, class Codes, class Prefetcher>
  static UNMASK_INLINE void sweep(Codes codes, int groups, const Group* x, int stride, Prefetcher& prefetcher,
                                  float* totals) {
    alignas(64) float sums[Rows * kTile];  // nothing else can reach a copy, so spare registers may hold it
    UNMASK_UNROLL for (int at = 0; at < Rows * kTile; at += kLanes) S::store(S::load(totals + at), sums + at);
    const auto multiply_group = [&](int group, int column) __attribute__((always_inline)) {
      Isa::template multiply_group<Rows>(codes.from(group, column), x + group, stride, prefetcher, sums + column);
    };
    if constexpr (Prefetcher::kWaitsOnMemory || Codes::kPanelsAlternate) {  // memory delivers them faster side by side
      for (int group = 0; group < groups; ++group) {
        if (group == groups - 1) prefetcher.before_last_group();
        UNMASK_ROLLED for (int at = 0; at < kTile; at += Isa::kInt8Columns) multiply_group(group, at);
      }
    } else {
      for (int at = 0; at < kTile; at += Isa::kInt8Columns) {
        for (int group = 0; group < groups; ++group) multiply_group(group, at);
      }
    }
    UNMASK_UNROLL for (int at = 0; at < Rows * kTile; at += kLanes) S::store(S::load(sums + at), totals + at);
  }

  // Calls body.operator()<Rows>(first) for each sweep. They are of about equal size.
  static UNMASK_INLINE void in_sweeps(int rows, int sweeps, auto body) {
    for (int first = 0; sweeps > 0; --sweeps) {
      const int count = pieces(rows - first, sweeps);
      S::template with_count<Isa::kInt8Rows>(
          count, [&]<int Rows>() __attribute__((always_inline)) { body.template operator()<Rows>(first); });
      first += count;
    }
  }

  static void sweep_rows(const Product& product, int tile, int sweeps, auto codes, auto prefetcher) {
    const int groups = pieces(product.inputs, kGroup);
    in_sweeps(product.rows, sweeps, [&]<int Rows>(int row) __attribute__((always_inline)) {
      const Group* x = static_cast<const Group*>(product.x) + static_cast<size_t>(row) * groups;
      alignas(64) float sums[Rows * kTile];
      UNMASK_UNROLL for (int v = 0; v < Rows * kVectors; ++v) S::store(Floats{}, sums + v * kLanes);
      sweep<Rows>(codes, groups, x, groups, prefetcher, sums);
      for (int r = 0; r < Rows; ++r) emit(product, tile, row + r, sums + r * kTile);
    });
  }

  // The tile is expanded to int8 a stretch at a time, and all rows share that work.
  static void multiply_expanded(const Product& product, int tile, Int4Codes<Isa> packed) {
    constexpr int kMaxRows = 256, kMaxGroups = 16;
    alignas(64) uint8_t expanded[kMaxGroups * group_bytes(Format::kInt8)];
    alignas(64) float sums[kMaxRows * kTile];
    const int groups = pieces(product.inputs, kGroup);

    for (int first = 0; first < product.rows; first += kMaxRows) {
      const int rows = least(product.rows - first, kMaxRows), sweeps = pieces(rows, Isa::kInt8Rows);
      // A few rows wait on memory, and a short stretch keeps it busy. Many rows are fetched best in long ones.
      const int stretch = rows <= 12 ? 2 : kMaxGroups;
      std::memset(sums, 0, sizeof(float) * rows * kTile);
      for (int group = 0; group < groups; group += stretch) {
        const int count = least(groups - group, stretch);
        expand(packed.from(group, 0), count, expanded);
        const Int8Codes<Isa> codes{expanded, size_t{kPanelGroupBytes} * count};
        const auto* next_stretch = reinterpret_cast<const uint8_t*>(packed.from(group + count, 0).panel);
        auto prefetcher = int4_prefetcher(next_stretch + kInt4Ahead, sweeps);
        in_sweeps(rows, sweeps, [&]<int Rows>(int row) __attribute__((always_inline)) {
          const Group* x = static_cast<const Group*>(product.x) + static_cast<size_t>(first + row) * groups + group;
          sweep<Rows>(codes, count, x, groups, prefetcher, sums + row * kTile);
        });
      }
      for (int row = 0; row < rows; ++row) emit(product, tile, first + row, sums + row * kTile);
    }
  }

  static UNMASK_INLINE void expand(Int4Codes<Isa> packed, int groups, uint8_t* __restrict tile) {
    for (int at = 0; at < 2 * groups; ++at) {
      const Int4Codes<Isa> from = packed.from(at / 2, at % 2 * kPanel);
      uint8_t* to = tile + (at % 2 * groups + at / 2) * kPanelGroupBytes;
      UNMASK_UNROLL for (size_t line = 0; line < sizeof(Int4Group); line += 64) {
        __builtin_prefetch(reinterpret_cast<const uint8_t*>(from.panel) + line + kInt4Ahead);
      }
      UNMASK_UNROLL for (int output = 0; output < kPanel; output += kLanes) {
        UNMASK_UNROLL for (int line = 0; line < kLines; ++line) {
          const auto codes = from.load(line, output);
          std::memcpy(to + line * kLineBytes + output * 4, &codes, sizeof codes);
        }
      }
    }
  }

  static void multiply_float(const Product& product, int tile) {
    const size_t inputs = product.inputs;
    const float* weights = static_cast<const float*>(product.tiles) + tile * inputs * kTile;
    for (int row = 0; row < product.rows; row += Isa::kFloatRows) {
      const int rows = least(product.rows - row, Isa::kFloatRows);
      float sums[Isa::kFloatRows * kTile];
      const float* x = static_cast<const float*>(product.x) + row * inputs;
      accumulate<false>(weights, weights + inputs * kTile, product.inputs, x, inputs, rows, sums, kTile);
      for (int r = 0; r < rows; ++r) emit(product, tile, row + r, sums + r * kTile);
    }
  }

  static UNMASK_INLINE void emit(const Product& product, int tile, int row, const float* sums) {
    Floats y[kVectors];
    UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
      y[v] = S::load(sums + v * kLanes);
      if (product.scales) y[v] *= S::load(product.scales + tile * kTile + v * kLanes);
      if (product.bias) y[v] += S::load(product.bias + tile * kTile + v * kLanes);
    }
    float* out = product.out + static_cast<size_t>(row) * product.width;
    if (product.emit == Emit::kSwiGlu || product.emit == Emit::kGeGlu) {
      UNMASK_UNROLL for (int v = 0; v < kVectors / 2; ++v) {
        const int at = tile * kPanel + v * kLanes;
        const Floats gate = product.emit == Emit::kSwiGlu ? S::silu(y[v]) : S::gelu(y[v]);
        S::store_some(gate * y[v + kVectors / 2], product.width - at, out + at);
      }
      return;
    }
    UNMASK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int at = tile * kTile + v * kLanes;
      if (at >= product.width) return;
      if (product.emit == Emit::kAdd) y[v] += S::load_some(out + at, product.width - at);
      S::store_some(y[v], product.width - at, out + at);
    }
  }
};

}  // namespace unmask
