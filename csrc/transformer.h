// A stack of pre-norm transformer layers over a paged KV cache. It knows no model family: embeddings come
// in as floats, and the final norm and the head are ordinary products.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "experts.h"
#include "matrix.h"

namespace unmask {

struct Shape {
  int hidden;
  int heads;
  int kv_heads;
  int head_dim;
  float eps;
  std::vector<float> frequencies;  // of the rotary pairs (i, i + frequencies.size())
  float rotary_scale;
  float query_growth;  // queries are scaled by 1 + query_growth * ln(1 + position / query_span)
  int query_span;

  int qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
};

// A low-rank term beside attention's output projection, for the rows that are marked kAdapted.
struct Adapter {
  Matrix in;
  Matrix out;
};

struct Layer {
  const float* attention_norm;
  Matrix qkv;
  const float* query_norm;  // per head; null if the family has none
  const float* key_norm;
  Matrix out;
  const float* mlp_norm;
  Mlp mlp;
  std::optional<Adapter> adapter;
  std::optional<Experts> experts;  // added to the MLP
  bool rotary = true;
};

// [pages][layers][kv_heads][head_elements]. A page is contiguous, so memory is taken as it is used.
struct Cache {
  void* data;
  int64_t pages;
  bool half;
};

// The rows of one pass. Rows of a sequence are adjacent and share a `table`.
struct Batch {
  std::span<const Row> rows;
  std::span<const int32_t> pages;
};

class Transformer {
 public:
  Transformer(Machine& machine, Shape shape, std::vector<Layer> layers, Cache cache);

  // Runs x[rows][hidden] through every layer, in place. states[rows][hidden_layers.size()][hidden] receives
  // the residual stream after each of `hidden_layers`. What x holds for a kNoLogits row is not defined.
  void forward(const Batch& batch, float* x, std::span<const int32_t> hidden_layers, float* states);

  // Stores keys and values made elsewhere, as kv[rows][layers][2][kv_heads][head_dim]. They get the
  // layers' key norms and the rotary embedding, in place.
  void inject(const Batch& batch, float* kv);

  // Copies keys and values from slot sources[i] to slot first + i of one sequence, in order.
  void move(std::span<const int32_t> pages, std::span<const int32_t> sources, int first);

  const Shape& shape() const { return shape_; }
  int layer_count() const { return static_cast<int>(layers_.size()); }

 private:
  struct RowSpan {
    int first;
    int count;
  };

  void check(const Batch& batch) const;
  void check_pages(std::span<const int32_t> pages) const;
  void finish_layer(const Batch& batch, int index, float* x);
  void finish_read_rows(const Batch& batch, float* x);
  void adapt(const Batch& batch, const Adapter& adapter, const float* attended, float* x);
  void prepare_rotary(const Batch& batch);
  void prepare_attention(const Batch& batch);
  void finish_head(float* head, const float* norm, bool rotary, int row) const;
  void store(const Batch& batch, int layer, float* keys, size_t row_stride);
  void attend(const Batch& batch, int layer, const float* qkv, float* out);
  HeadCache head_cache(int layer, int kv_head, const int32_t* pages) const;

  Machine& machine_;
  Shape shape_;
  std::vector<Layer> layers_;
  Cache cache_;
  Multiplier multiplier_;
  Mixer mixer_;
  std::vector<Row> read_rows_;
  std::vector<RowSpan> spans_;
  size_t floats_per_thread_ = 0;
  Scratch<float> qkv_, attended_, activated_, rotary_, attention_;
};

}  // namespace unmask
