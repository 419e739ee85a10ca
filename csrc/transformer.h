// A stack of pre-norm layers. It knows no model family: embeddings come in as floats, and the final norm and the
// head are ordinary products.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "attender.h"
#include "experts.h"
#include "recurrence.h"

namespace unmask {

struct Shape {
  int hidden;
  float eps;
  std::vector<Rope> ropes;
  QueryGrowth query_growth = {};
  bool gelu = false;        // the MLPs' gates are otherwise SiLU
  int layer_embedding = 0;  // the width of a row's further input to each layer
};

// A low-rank term beside the mixer's output projection, for the rows that are marked kAdapted.
struct Adapter {
  Matrix in;
  Matrix out;
};

// A third branch, in which the residual stream gates the row's input to this layer.
struct EmbeddingBranch {
  Matrix gate;
  Matrix out;
  const float* norm;
};

struct Layer {
  const float* mixer_norm;
  Matrix in;
  std::variant<SelfAttention, DeltaRule> mixer;
  Matrix out;
  const float* mlp_norm;
  std::optional<Mlp> mlp = {};
  std::optional<Experts> experts = {};  // added to the MLP
  std::optional<Adapter> adapter = {};
  const float* after_mixer_norm = nullptr;  // of a branch, before it joins the residual stream
  const float* after_mlp_norm = nullptr;
  std::optional<EmbeddingBranch> embedding = {};
  float scale = 1;         // of the layer's output ...
  float canvas_scale = 1;  // ... and in rows that are marked kDenoising
};

// What a pass reads and writes, beside the cache.
struct Streams {
  float* x;  // [rows][hidden]. What it ends as in a kNoLogits row is not defined
  std::span<const int32_t> hidden_layers = {};
  float* hidden_states = nullptr;           // [rows][hidden_layers][hidden]: x after each of those
  const float* layer_embeddings = nullptr;  // [rows][layers][layer_embedding]
  float* record = nullptr;                  // [rows with a tree mask][record_width], for `replay`
};

class Transformer {
 public:
  Transformer(Machine& machine, Shape shape, std::vector<Layer> layers);

  // Runs x through every layer, in place.
  void forward(const Batch& batch, const Streams& streams);

  // Only the attention of one layer, for rows that were projected elsewhere.
  void attend(const Batch& batch, int layer, float* projected, float* out);

  // Stores keys and values made elsewhere, as kv[rows][layers][2][kv_heads][head_dim]. They get the
  // layers' norms and the rotary embedding, in place.
  void inject(const Batch& batch, float* kv);

  // Copies keys and values from slot sources[i] to slot first + i of one sequence, which has no rows, in order.
  void move(const Batch& sequence, std::span<const int32_t> sources, int first);

  // Advances a state by rows that a pass has recorded.
  void replay(const float* record, int rows, StateMove states);

  const Shape& shape() const { return shape_; }
  int layer_count() const { return static_cast<int>(layers_.size()); }
  const SelfAttention& attention(int layer) const;
  size_t kv_width() const { return kv_width_; }
  size_t record_width() const { return record_width_; }

 private:
  void check(const Layer& layer) const;
  void check(const Batch& batch) const;
  void project(const Batch& batch, const Layer& layer, const float* x);
  float* record(const Batch& batch, const DeltaRule& rule, float* record) const;
  Batch read_rows(const Batch& batch, const Layer& layer, float* x);
  void mix(const Batch& batch, const Layer& layer, float* x);
  void adapt(const Batch& batch, const Adapter& adapter, const float* mixed, float* x);
  void feed_forward(const Layer& layer, int rows, float* x);
  void add_embedding(int index, const float* layer_embeddings, int rows, float* x);
  void add_product(const Matrix& matrix, const float* inputs, const float* norm, int rows, float* x);
  void add_normed(float* branch, const float* norm, int rows, float* x);

  Machine& machine_;
  Shape shape_;
  std::vector<Layer> layers_;
  int last_storing_ = 0;  // past this layer, a row that is not read has nothing left to do
  size_t kv_width_ = 0, record_width_ = 0;
  int64_t page_count_ = INT64_MAX, window_page_count_ = INT64_MAX, state_count_ = INT64_MAX;
  Multiplier multiplier_;
  Attender attender_;
  Recurrence recurrence_;
  Mixer mixer_;
  std::vector<Row> read_rows_;
  std::vector<int> origins_;  // of the rows that are still being run
  Scratch<float> projected_, mixed_, activated_, branch_, routed_;
};

}  // namespace unmask
