// Attention layers over a paged KV cache: all that lies between their two projections.
#pragma once

#include <vector>

#include "batch.h"
#include "machine.h"

namespace unmask {

// Element i of a head turns with element i + frequencies.size().
struct Rope {
  std::vector<float> frequencies;
  float scale;
};

// One layer's share of the cache: [pages][kv_heads][head_elements]. The layers of a page lie side by side, so memory
// is taken as it is used.
struct Cache {
  void* data;
  int64_t pages;
  size_t page_stride;  // in elements
  bool half;
};

enum class Kv {
  kOwn,
  kTied,      // the keys' projection gives the values too
  kBorrowed,  // an earlier layer has filled the cache
};

// A projected row holds its queries, then its keys, then its values.
struct SelfAttention {
  int heads;
  int kv_heads;
  int head_dim;
  Cache cache;
  float scale;                        // of the scores
  int rope = -1;                      // which of the stack's, if any
  const float* query_norm = nullptr;  // per head
  const float* key_norm = nullptr;
  bool value_norm = false;
  int window = 0;
  Kv kv = Kv::kOwn;
  bool gated = false;  // each head's query is followed by as many gates

  int query_stride() const { return gated ? 2 * head_dim : head_dim; }
  int query_width() const { return heads * query_stride(); }
  int kv_width() const { return kv == Kv::kBorrowed ? 0 : 2 * kv_heads * head_dim; }
  int width() const { return query_width() + kv_width(); }
  int projected() const { return kv == Kv::kTied ? width() - kv_heads * head_dim : width(); }
  int mixed() const { return heads * head_dim; }
};

// Queries are scaled by 1 + beta * ln(1 + position / span).
struct QueryGrowth {
  float beta = 0;
  int span = 1;
};

class Attender {
 public:
  Attender(Machine& machine, std::vector<Rope> ropes, float eps, QueryGrowth growth)
      : machine_(machine), ropes_(std::move(ropes)), eps_(eps), growth_(growth) {}

  void check(const SelfAttention& layer) const;

  // Must come before `store` and `attend` are called with these rows.
  void prepare(const Batch& batch);

  // Each row of `keys` holds all its keys, then all its values. They get their norms and rotation in place.
  void store(const Batch& batch, const SelfAttention& layer, float* keys, size_t row_stride);

  void attend(const Batch& batch, const SelfAttention& layer, const float* projected, float* out);

  // Copies one head's keys and values from slot sources[i] to slot first + i, in order.
  static void move(const Batch& sequence, const SelfAttention& layer, int kv_head, std::span<const int32_t> sources,
                   int first);

 private:
  struct RowSpan {
    int first;
    int count;
  };

  size_t cut_into_spans(const Batch& batch, const SelfAttention& layer);
  void finish_head(const SelfAttention& layer, float* head, const float* norm, int row) const;

  Machine& machine_;
  std::vector<Rope> ropes_;
  float eps_;
  QueryGrowth growth_;
  std::vector<size_t> turn_starts_;  // of each rope's cosines and sines, [rows][2][pairs]
  std::vector<RowSpan> spans_;
  Scratch<float> turns_, scratch_;
};

}  // namespace unmask
