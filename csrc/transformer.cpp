#include "transformer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace unmask {
namespace {

constexpr int64_t kMaxSlots = 1 << 30;

int projected_width(const Layer& layer) {
  return std::visit([](const auto& mixer) { return mixer.width(); }, layer.mixer);
}

void move_row(float* rows, size_t width, size_t from, size_t to) {
  if (from != to) std::copy_n(rows + from * width, width, rows + to * width);
}

void scale_row(float* row, int width, float scale) {
  for (int i = 0; i < width; ++i) row[i] *= scale;
}

}  // namespace

Transformer::Transformer(Machine& machine, Shape shape, std::vector<Layer> layers)
    : machine_(machine),
      shape_(std::move(shape)),
      layers_(std::move(layers)),
      multiplier_(machine),
      attender_(machine, shape_.ropes, shape_.eps, shape_.query_growth),
      recurrence_(machine, shape_.eps),
      mixer_(machine) {
  for (int index = 0; index < layer_count(); ++index) {
    check(layers_[index]);
    if (const auto* rule = std::get_if<DeltaRule>(&layers_[index].mixer)) {
      state_count_ = std::min(state_count_, rule->states.count);
      record_width_ += rule->width();
      last_storing_ = index + 1;  // its state is made along with its output
      continue;
    }
    const SelfAttention& own = attention(index);
    int64_t& pages = own.window ? window_page_count_ : page_count_;
    pages = std::min(pages, own.cache.pages);
    kv_width_ += own.kv_width();
    if (own.kv != Kv::kBorrowed) last_storing_ = index;
  }
}

void Transformer::forward(const Batch& whole, const Streams& streams) {
  check(whole);
  int exit = last_storing_;
  for (const int32_t layer : streams.hidden_layers) {
    require(layer >= 0 && layer < layer_count(), "a hidden layer is out of range");
    exit = std::max(exit, layer + 1);
  }
  if (record_width_) recurrence_.prepare(whole);
  attender_.prepare(whole);
  origins_.resize(whole.rows.size());
  std::iota(origins_.begin(), origins_.end(), 0);
  const size_t hidden = shape_.hidden;
  float *x = streams.x, *recorded = streams.record;
  Batch batch = whole;

  for (int index = 0; index < layer_count(); ++index) {
    const Layer& layer = layers_[index];
    project(batch, layer, x);
    if (const auto* rule = std::get_if<DeltaRule>(&layer.mixer)) recorded = record(batch, *rule, recorded);
    if (index == exit) batch = read_rows(batch, layer, x);
    const int rows = static_cast<int>(batch.rows.size());
    if (!rows) return;

    mix(batch, layer, x);
    feed_forward(layer, rows, x);
    if (layer.embedding) add_embedding(index, streams.layer_embeddings, rows, x);
    for (int row = 0; row < rows; ++row) {
      const float scale = batch.rows[row].marks & kDenoising ? layer.canvas_scale : layer.scale;
      if (scale != 1) scale_row(x + row * hidden, shape_.hidden, scale);
    }

    for (size_t at = 0; at < streams.hidden_layers.size(); ++at) {
      for (int row = 0; row < rows && streams.hidden_layers[at] == index; ++row) {
        std::copy_n(x + row * hidden, hidden,
                    streams.hidden_states + (row * streams.hidden_layers.size() + at) * hidden);
      }
    }
  }
  for (size_t row = origins_.size(); row-- > 0;) move_row(x, hidden, row, origins_[row]);
}

void Transformer::project(const Batch& batch, const Layer& layer, const float* x) {
  const int rows = static_cast<int>(batch.rows.size()), width = projected_width(layer);
  const Norm norm{layer.mixer_norm, shape_.eps};
  float* projected = projected_.reserve(batch.rows.size() * width);
  multiplier_.multiply(layer.in, x, rows, norm, Emit::kStore, projected, width);
  if (const auto* rule = std::get_if<DeltaRule>(&layer.mixer)) {
    multiplier_.multiply(rule->rates, x, rows, norm, Emit::kStore, projected + rule->rates_at(), width);
  } else {
    const SelfAttention& own = std::get<SelfAttention>(layer.mixer);
    attender_.store(batch, own, projected + own.query_width(), width);
  }
}

// Copies what was projected for the rows of trees. Returns where the next layer's goes.
float* Transformer::record(const Batch& batch, const DeltaRule& rule, float* record) const {
  const size_t width = rule.width();
  size_t node = 0;
  for (size_t row = 0; row < batch.rows.size(); ++row) {
    if (batch.rows[row].tree_mask) std::copy_n(projected_.data() + row * width, width, record + node++ * record_width_);
  }
  return node ? record + width : record;
}

// The rows whose logits are wanted move to the front, and go on alone.
Batch Transformer::read_rows(const Batch& batch, const Layer& layer, float* x) {
  read_rows_.clear();
  origins_.clear();
  for (int row = 0; row < std::ssize(batch.rows); ++row) {
    if (batch.rows[row].marks & kNoLogits) continue;
    move_row(x, shape_.hidden, row, read_rows_.size());
    move_row(projected_.data(), projected_width(layer), row, read_rows_.size());
    read_rows_.push_back(batch.rows[row]);
    origins_.push_back(row);
  }
  const Batch read{read_rows_, batch.pages, batch.window_pages};
  if (read.rows.size() < batch.rows.size()) attender_.prepare(read);
  return read;
}

void Transformer::mix(const Batch& batch, const Layer& layer, float* x) {
  float* mixed = mixed_.reserve(batch.rows.size() * layer.out.inputs);
  if (const auto* rule = std::get_if<DeltaRule>(&layer.mixer)) {
    recurrence_.run(*rule, projected_.data(), rule->width(), mixed);
  } else {
    attender_.attend(batch, std::get<SelfAttention>(layer.mixer), projected_.data(), mixed);
  }
  add_product(layer.out, mixed, layer.after_mixer_norm, static_cast<int>(batch.rows.size()), x);
  if (layer.adapter) adapt(batch, *layer.adapter, mixed, x);
}

void Transformer::adapt(const Batch& batch, const Adapter& adapter, const float* mixed, float* x) {
  const auto adapted = [](const Row& row) { return (row.marks & kAdapted) != 0; };
  const auto begin = batch.rows.begin(), end = batch.rows.end();
  const int rank = adapter.out.inputs;
  for (auto first = std::find_if(begin, end, adapted); first != end;) {
    const auto last = std::find_if_not(first, end, adapted);
    const int rows = static_cast<int>(last - first);
    float* low = activated_.reserve(static_cast<size_t>(rows) * rank);
    multiplier_.multiply(adapter.in, mixed + (first - begin) * adapter.in.inputs, rows, {}, Emit::kStore, low, rank);
    multiplier_.multiply(adapter.out, low, rows, {}, Emit::kAdd, x + (first - begin) * shape_.hidden, shape_.hidden);
    first = std::find_if(last, end, adapted);
  }
}

void Transformer::feed_forward(const Layer& layer, int rows, float* x) {
  const Norm norm{layer.mlp_norm, shape_.eps};
  const Emit gating = shape_.gelu ? Emit::kGeGlu : Emit::kSwiGlu;
  const size_t size = size_t{1} * rows * shape_.hidden, width = layer.mlp ? layer.mlp->width() : 0;
  const Experts* experts = layer.experts ? &*layer.experts : nullptr;
  float* activated = activated_.reserve(rows * width);
  if (layer.mlp) multiplier_.multiply(layer.mlp->gate_up, x, rows, norm, gating, activated, layer.mlp->width());

  if (experts && experts->mlp_gate) {
    float* gates = branch_.reserve(rows);
    multiplier_.multiply(*experts->mlp_gate, x, rows, norm, Emit::kStore, gates, 1);
    for (int row = 0; row < rows; ++row) scale_row(activated + row * width, width, 1 / (1 + std::exp(-gates[row])));
  }
  if (!experts || !experts->apart) {
    if (experts) mixer_.add(*experts, x, rows, norm, norm, gating, x);
    if (layer.mlp) add_product(layer.mlp->down, activated, layer.after_mlp_norm, rows, x);
    return;
  }

  const Experts::Apart& apart = *experts->apart;
  float *routed = routed_.reserve(2 * size), *both = routed + size;
  std::fill_n(routed, 2 * size, 0.0f);
  mixer_.add(*experts, x, rows, {apart.router_norm, shape_.eps}, {apart.norm, shape_.eps}, gating, routed);
  add_product(layer.mlp->down, activated, apart.after_shared_norm, rows, both);
  add_normed(routed, apart.after_norm, rows, both);
  add_normed(both, layer.after_mlp_norm, rows, x);
}

void Transformer::add_embedding(int index, const float* layer_embeddings, int rows, float* x) {
  const EmbeddingBranch& branch = *layers_[index].embedding;
  const size_t width = shape_.layer_embedding;
  float *gates = activated_.reserve(2 * rows * width), *gated = gates + rows * width;
  multiplier_.multiply(branch.gate, x, rows, {}, Emit::kStore, gates, shape_.layer_embedding);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(layer_embeddings + (origins_[row] * layers_.size() + index) * width, width, gated + row * width);
    machine_.kernels.gate(shape_.gelu ? Activation::kGelu : Activation::kSilu, gates + row * width,
                          shape_.layer_embedding, gated + row * width);
  }
  add_product(branch.out, gated, branch.norm, rows, x);
}

// Adds a product to x, normed if there is a `norm`.
void Transformer::add_product(const Matrix& matrix, const float* inputs, const float* norm, int rows, float* x) {
  if (!norm) return multiplier_.multiply(matrix, inputs, rows, {}, Emit::kAdd, x, shape_.hidden);
  float* branch = branch_.reserve(size_t{1} * rows * shape_.hidden);
  multiplier_.multiply(matrix, inputs, rows, {}, Emit::kStore, branch, shape_.hidden);
  add_normed(branch, norm, rows, x);
}

void Transformer::add_normed(float* branch, const float* norm, int rows, float* x) {
  const size_t hidden = shape_.hidden;
  machine_.pool.run(rows, [&](int row, int) {
    float *own = branch + row * hidden, *sum = x + row * hidden;
    machine_.kernels.rms_norm(own, norm, shape_.eps, shape_.hidden, own);
    for (size_t i = 0; i < hidden; ++i) sum[i] += own[i];
  });
}

void Transformer::attend(const Batch& batch, int layer, float* projected, float* out) {
  const SelfAttention& own = attention(layer);
  check(batch);
  attender_.prepare(batch);
  attender_.store(batch, own, projected + own.query_width(), own.width());
  attender_.attend(batch, own, projected, out);
}

void Transformer::inject(const Batch& batch, float* kv) {
  check(batch);
  attender_.prepare(batch);
  for (int layer = 0; layer < layer_count(); ++layer) {
    attender_.store(batch, attention(layer), kv, kv_width_);
    kv += attention(layer).kv_width();
  }
}

void Transformer::move(const Batch& sequence, std::span<const int32_t> sources, int first) {
  check(sequence);
  const int64_t slots = std::min<int64_t>(std::ssize(sequence.pages) * kPage, kMaxSlots);
  require(first >= 0 && first + std::ssize(sources) <= slots, "a target slot has no page");
  for (const int32_t source : sources) require(source >= 0 && source < slots, "a source slot has no page");
  machine_.pool.run(layer_count(), [&](int layer, int) {
    const auto* own = std::get_if<SelfAttention>(&layers_[layer].mixer);
    if (!own || own->kv == Kv::kBorrowed) return;
    for (int kv_head = 0; kv_head < own->kv_heads; ++kv_head) Attender::move(sequence, *own, kv_head, sources, first);
  });
}

void Transformer::replay(const float* record, int rows, StateMove states) {
  read_rows_.clear();
  for (int row = 0; row < rows; ++row) read_rows_.push_back({row, row, row + 1, 0, 0, 0});
  check(Batch{{}, {}, {}, {&states, 1}});
  recurrence_.prepare({read_rows_, {}, {}, {&states, 1}});
  for (const Layer& layer : layers_) {
    if (const auto* rule = std::get_if<DeltaRule>(&layer.mixer)) {
      recurrence_.run(*rule, record, record_width_, nullptr);
      record += rule->width();
    }
  }
}

const SelfAttention& Transformer::attention(int layer) const {
  require(layer >= 0 && layer < layer_count() && std::holds_alternative<SelfAttention>(layers_[layer].mixer),
          "that is no attention layer");
  return std::get<SelfAttention>(layers_[layer].mixer);
}

void Transformer::check(const Layer& layer) const {
  const int hidden = shape_.hidden;
  const int projected = std::visit([](const auto& mixer) { return mixer.projected(); }, layer.mixer);
  const int mixed = std::visit([](const auto& mixer) { return mixer.mixed(); }, layer.mixer);
  require(layer.in.has_shape(projected, hidden) && layer.out.has_shape(hidden, mixed),
          "a mixer's projection does not fit the shape");
  if (const auto* rule = std::get_if<DeltaRule>(&layer.mixer)) {
    require(rule->value_heads % rule->key_heads == 0, "value_heads must be a multiple of key_heads");
    require(rule->rates.has_shape(2 * rule->value_heads, hidden), "the rates do not fit the shape");
  } else {
    attender_.check(std::get<SelfAttention>(layer.mixer));
  }
  require(!layer.mlp || layer.mlp->fits(hidden), "the MLP does not fit the shape");
  if (const auto& adapter = layer.adapter) {
    require(adapter->in.has_shape(adapter->out.inputs, mixed) && adapter->out.has_shape(hidden, adapter->out.inputs),
            "the adapter does not fit the shape");
  }
  if (const auto& branch = layer.embedding) {
    const int width = shape_.layer_embedding;
    require(branch->gate.has_shape(width, hidden) && branch->out.has_shape(hidden, width),
            "the layer's embedding does not fit the shape");
  }
  if (const auto& experts = layer.experts) {
    experts->check(hidden);
    require(layer.mlp || !(experts->apart || experts->mlp_gate), "these experts need an MLP beside them");
    require(experts->apart.has_value() == (layer.after_mlp_norm != nullptr), "only experts that are apart are normed");
  }
}

void Transformer::check(const Batch& batch) const {
  const auto within = [](int64_t count) { return [count](int32_t number) { return number >= 0 && number < count; }; };
  require(batch.window_pages.size() == batch.pages.size(), "the two page lists differ in length");
  require(std::ranges::all_of(batch.pages, within(page_count_)) &&
              std::ranges::all_of(batch.window_pages, within(window_page_count_)),
          "a page is outside the cache");
  for (const StateMove& move : batch.states) {
    require(within(state_count_)(move.from) && within(state_count_)(move.to), "there is no such state");
  }
  const bool windowed = window_page_count_ != INT64_MAX;
  for (const Row& row : batch.rows) {
    require(row.table >= 0 && row.table < std::ssize(batch.pages), "a row's table is outside the page list");
    const int64_t slots = std::min<int64_t>((std::ssize(batch.pages) - row.table) * kPage, kMaxSlots);
    require(row.position >= 0, "a row's position is negative");
    require(row.slot >= 0 && row.slot < slots, "a row's slot has no page");
    require(row.kv_len >= 0 && row.kv_len <= slots && visible_end(row) <= slots, "a row sees a slot that has no page");
    require(visible_end(row) > 0, "a row sees nothing");
    require(!windowed || (row.window_end >= 0 && row.window_end <= row.kv_len + std::popcount(row.tree_mask)),
            "a row's window ends past all that it sees");
  }
}

}  // namespace unmask
