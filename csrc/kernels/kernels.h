// The arithmetic of a pass, as a table of functions per instruction set.
//
// Within one table, a row's result never depends on the rows beside it or on how work is split. That is
// what makes a checked draft equal one-token decoding bit for bit.
#pragma once

#include "formats.h"

namespace unmask {

enum class Emit {
  kStore,
  kAdd,     // into the residual stream
  kSwiGlu,  // a tile holds 16 gates, then their 16 values, and yields 16 outputs
  kGeGlu,   // the same, with GELU for SiLU
};

enum class Activation { kSigmoid, kSilu, kGelu };

// How a quantised product gets its weights to the registers. All ways give the same bits, and CPUs differ in which is
// fastest.
enum class Schedule : uint8_t {
  kUnaided,   // the hardware prefetches by itself
  kAhead,     // a little way ahead in this tile, if one sweep holds the rows
  kNextTile,  // the sweeps share the fetching of the next tile
  kExpanded,  // int4 is expanded to int8 in the cache, once for all sweeps
};

struct Product {
  Format format;
  const void* tiles;    // if floats, [tiles][inputs][kTile]
  const float* scales;  // one per tile column; null for float tiles
  const float* bias;    // one per tile column, or null
  const void* x;        // float[rows][inputs] for float tiles, else Group[rows][groups]
  int rows;
  int inputs;
  Emit emit;
  float* out;  // [rows][width]
  int width;
  Schedule schedule = Schedule::kNextTile;
};

// One layer's keys and values for one KV head.
struct HeadCache {
  void* first_page;
  size_t page_stride;  // in elements
  const int32_t* pages;
  int head_dim;
  bool half;
};

// Consecutive rows of one sequence, and the query heads that share a KV head.
struct Attention {
  HeadCache cache;
  const Row* rows;
  int row_count;
  int heads;
  const float* queries;  // [row_count * heads][head_dim], already scaled
  float* scores;         // scratch, [row_count * heads][visible slots rounded up to pages]
  float* out;            // [row_count * heads][head_dim rounded up to tiles]
  int window = 0;        // if it has one
};

// One row's step of the gated delta rule, for kTile columns of a matrix.
struct DeltaStep {
  const float* from;  // [depth][kTile]
  float* to;          // the same, another, or null
  int depth;
  const float* query;  // [depth]
  const float* key;
  float* values;  // [kTile]. They become what the query finds in the new matrix
  float decay;
  float strength;
};

struct SoftmaxSums {
  float total;     // of exp(z), where z = (logit - largest) * sharpness
  float weighted;  // of z * exp(z)
};

struct Kernels {
  const char* name;
  void (*rms_norm)(const float* x, const float* weight, float eps, int count, float* out);
  void (*quantise_activations)(const float* x, int count, Group* out);
  // Writes one output's codes into column `column` of a tile and returns their scale.
  float (*quantise_weights)(const float* w, int count, Format format, uint8_t* tile, int column);
  void (*multiply)(const Product& product, int tile);
  void (*store)(const HeadCache& cache, int64_t slot, const float* key, const float* value);
  void (*attend)(const Attention& attention);
  void (*delta_step)(const DeltaStep& step);
  // Multiplies x by the gates' activations.
  void (*gate)(Activation activation, const float* gates, int count, float* x);
  float (*largest)(const float* x, int count);
  SoftmaxSums (*softmax_sums)(const float* logits, int count, float largest, float sharpness);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kNeonKernels;

// The tables that this CPU can run, fastest first, ended by null.
const Kernels* const* supported_kernels();

}  // namespace unmask
