// How weights, activations and the KV cache lie in memory. Every instruction set reads the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace unmask {

// Every product is made of tiles 32 columns wide: 32 outputs of a matrix, the 32 keys of a page,
// or 32 elements of its values.
constexpr int kTile = 32;
constexpr int kPage = kTile;

// Inputs are rotated by a Hadamard matrix and quantised in groups of 64.
constexpr int kGroup = 64;

// An int8 tile is two panels of 16 outputs. A panel is [inputs / 4][16][4] bytes, each code + 128.
constexpr int kPanel = 16;
constexpr int kPanelGroupBytes = kPanel * kGroup;
constexpr int kCodeOffset = 128;

// Codes are bounded by their Euclidean length, not by their largest element.
//
// Without VNNI, x86 multiplies bytes in pairs into saturating 16-bit lanes, and widening every result
// halves the throughput. Within a run of inputs, every second pair lands in the same lane. With the
// lengths below, Cauchy-Schwarz proves that no pair saturates and no lane overflows, so pairs.h widens once
// a run and still gets the exact sum. Rotated values are near Gaussian, so this costs little precision.
constexpr int kRun = 32;
constexpr int kRunsPerGroup = kGroup / kRun;
constexpr int kPanelRunBytes = kPanel * kRun;

struct CodeLimits {
  float pair;  // length of two neighbouring codes
  float lane;  // length of the kRun / 2 codes that share a lane
};
constexpr CodeLimits kWeightLimits{118, 181};
constexpr CodeLimits kActivationLimits{109, 181};
static_assert((kWeightLimits.pair + kCodeOffset * 1.4143f) * kActivationLimits.pair <= INT16_MAX);
static_assert(kWeightLimits.lane * kActivationLimits.lane <= INT16_MAX);

// An int4 tile is an int8 tile whose codes lie on grids of 16 levels: code + 128 = base + step * level. An output has
// one grid for each lane of a group, so both fill a 16-bit lane just where its codes do. The tile is
// [inputs / 64][2] of these, one for each panel.
struct Int4Group {
  struct Grid {
    uint8_t step;  // at most kLongestStep, so that no product leaves its byte
    uint8_t base;
  } grids[kPanel][2];
  uint8_t levels[kGroup / 8][kPanel][4];  // four inputs in the low nibbles, the next four in the high ones
};
constexpr int kTopLevel = 15;
constexpr int kLongestStep = UINT8_MAX / kTopLevel;
// A lane's 16 levels of a run are at most 4 * kTopLevel long, so their products can stay in 16 bits for a whole group.
static_assert(kRunsPerGroup * 4 * kTopLevel * kActivationLimits.lane <= INT16_MAX);

enum class Format { kFloat32, kInt8, kInt4 };

// 64 activations of one row. The starts cancel the weights' offset.
struct Group {
  int8_t codes[kGroup];
  int16_t lane_starts[kRunsPerGroup][2];  // -128 * the sum of a lane's codes, modulo 2^16
  int32_t start;                          // -128 * the sum of all codes
  int16_t lane_sums[2];                   // of a lane's codes in all runs, which multiply an int4 grid's base
  float scale;
};

using Half = uint16_t;  // IEEE binary16

constexpr int pieces(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return pieces(count, size) * size; }

// The bytes of a quantised tile for each group of inputs.
constexpr size_t group_bytes(Format format) {
  return format == Format::kInt4 ? 2 * sizeof(Int4Group) : 2 * kPanelGroupBytes;
}

// One head's share of one page in one layer: keys as [head_dim][kPage], then values as
// [head_dim / kTile][kPage][kTile].
constexpr int key_elements(int head_dim) { return head_dim * kPage; }
constexpr int head_elements(int head_dim) { return key_elements(head_dim) + round_up(head_dim, kTile) * kPage; }

// One row of a pass. Causal, block, full and tree attention differ only in `kv_len` and `tree_mask`.
struct Row {
  int64_t position;        // for the rotary embedding
  int64_t slot;            // where in its sequence the row's key and value go
  int64_t kv_len;          // it attends to slots [0, kv_len) ...
  uint64_t tree_mask;      // ... and to slot kv_len + i for each set bit i
  int64_t table;           // where its sequence's pages begin in the pass's page list
  int64_t marks;           // a sum of the following
  int64_t window_end = 0;  // a window of n hides the positions before window_end - n
};
constexpr int kAdapted = 1;    // the layers' adapters apply
constexpr int kNoLogits = 2;   // only its keys and values are wanted, so it may leave the layers early
constexpr int kDenoising = 4;  // it belongs to a noisy canvas

constexpr int64_t visible_end(const Row& row) {
  return row.kv_len + (row.tree_mask ? 64 - __builtin_clzll(row.tree_mask) : 0);
}

}  // namespace unmask
