#include "transformer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace unmask {
namespace {

// Queries that share one sweep of a head's cache. More would leave too few tasks to go round.
constexpr int kQueriesPerTask = 24;
constexpr int64_t kMaxSlots = 1 << 30;

template <class Element>
void move_slot(const HeadCache& cache, int from, int to) {
  const auto page = [&](int slot) {
    return static_cast<Element*>(cache.first_page) + cache.pages[slot / kPage] * cache.page_stride;
  };
  const Element* source = page(from);
  Element* target = page(to);
  from %= kPage;
  to %= kPage;
  for (int i = 0; i < cache.head_dim; ++i) target[i * kPage + to] = source[i * kPage + from];
  for (int at = key_elements(cache.head_dim); at < head_elements(cache.head_dim); at += kPage * kTile) {
    std::memmove(target + at + to * kTile, source + at + from * kTile, kTile * sizeof(Element));
  }
}

}  // namespace

Transformer::Transformer(Machine& machine, Shape shape, std::vector<Layer> layers, Cache cache)
    : machine_(machine),
      shape_(std::move(shape)),
      layers_(std::move(layers)),
      cache_(cache),
      multiplier_(machine),
      mixer_(machine) {
  const int hidden = shape_.hidden, attended = shape_.heads * shape_.head_dim;
  for (const Layer& layer : layers_) {
    require(layer.qkv.has_shape(shape_.qkv_width(), hidden), "qkv does not fit the shape");
    require(layer.out.has_shape(hidden, attended), "out does not fit the shape");
    require(layer.mlp.fits(hidden), "the MLP does not fit the shape");
    if (layer.adapter) {
      const int rank = layer.adapter->out.inputs;
      require(layer.adapter->in.has_shape(rank, attended) && layer.adapter->out.has_shape(hidden, rank),
              "the adapter does not fit the shape");
    }
    if (layer.experts) layer.experts->check(hidden);
  }
}

void Transformer::forward(const Batch& batch, float* x, std::span<const int32_t> hidden_layers, float* states) {
  check(batch);
  for (const int32_t layer : hidden_layers)
    require(layer >= 0 && layer < layer_count(), "a hidden layer is out of range");
  prepare_rotary(batch);
  prepare_attention(batch);
  const int rows = static_cast<int>(batch.rows.size()), hidden = shape_.hidden, qkv_width = shape_.qkv_width();
  float* qkv = qkv_.reserve(batch.rows.size() * qkv_width);

  for (int index = 0; index < layer_count(); ++index) {
    const Layer& layer = layers_[index];
    multiplier_.multiply(layer.qkv, x, rows, {layer.attention_norm, shape_.eps}, Emit::kStore, qkv, qkv_width);
    store(batch, index, qkv + shape_.heads * shape_.head_dim, qkv_width);
    const bool wanted = std::find(hidden_layers.begin(), hidden_layers.end(), index) != hidden_layers.end();
    index + 1 < layer_count() || wanted ? finish_layer(batch, index, x) : finish_read_rows(batch, x);

    for (size_t at = 0; at < hidden_layers.size(); ++at) {
      if (hidden_layers[at] != index) continue;
      for (size_t row = 0; row < batch.rows.size(); ++row) {
        std::copy_n(x + row * hidden, hidden, states + (row * hidden_layers.size() + at) * hidden);
      }
    }
  }
}

// All that follows the storing of keys and values.
void Transformer::finish_layer(const Batch& batch, int index, float* x) {
  const Layer& layer = layers_[index];
  const int rows = static_cast<int>(batch.rows.size()), hidden = shape_.hidden, width = layer.mlp.width();
  float* attended = attended_.reserve(batch.rows.size() * shape_.heads * shape_.head_dim);
  attend(batch, index, qkv_.data(), attended);
  multiplier_.multiply(layer.out, attended, rows, {}, Emit::kAdd, x, hidden);
  if (layer.adapter) adapt(batch, *layer.adapter, attended, x);

  const Norm norm{layer.mlp_norm, shape_.eps};
  float* activated = activated_.reserve(batch.rows.size() * width);
  multiplier_.multiply(layer.mlp.gate_up, x, rows, norm, Emit::kSwiGlu, activated, width);
  if (layer.experts) mixer_.add(*layer.experts, x, rows, norm);
  multiplier_.multiply(layer.mlp.down, activated, rows, {}, Emit::kAdd, x, hidden);
}

// Finishes the last layer for the rows that are read: they move to the front, and back again.
void Transformer::finish_read_rows(const Batch& batch, float* x) {
  const auto move_row = [](float* rows, size_t width, size_t from, size_t to) {
    if (from != to) std::copy_n(rows + from * width, width, rows + to * width);
  };
  read_rows_.clear();
  for (size_t row = 0; row < batch.rows.size(); ++row) {
    if (batch.rows[row].marks & kNoLogits) continue;
    move_row(x, shape_.hidden, row, read_rows_.size());
    move_row(qkv_.data(), shape_.qkv_width(), row, read_rows_.size());
    move_row(rotary_.data(), 2 * shape_.frequencies.size(), row, read_rows_.size());
    read_rows_.push_back(batch.rows[row]);
  }
  if (read_rows_.empty()) return;
  const Batch read{read_rows_, batch.pages};
  prepare_attention(read);
  finish_layer(read, layer_count() - 1, x);
  for (size_t row = batch.rows.size(), from = read_rows_.size(); row-- > 0;) {
    if (!(batch.rows[row].marks & kNoLogits)) move_row(x, shape_.hidden, --from, row);
  }
}

void Transformer::adapt(const Batch& batch, const Adapter& adapter, const float* attended, float* x) {
  const auto adapted = [](const Row& row) { return (row.marks & kAdapted) != 0; };
  const auto begin = batch.rows.begin(), end = batch.rows.end();
  const int rank = adapter.out.inputs;
  for (auto first = std::find_if(begin, end, adapted); first != end;) {
    const auto last = std::find_if_not(first, end, adapted);
    const int rows = static_cast<int>(last - first);
    float* low = activated_.reserve(static_cast<size_t>(rows) * rank);
    multiplier_.multiply(adapter.in, attended + (first - begin) * adapter.in.inputs, rows, {}, Emit::kStore, low, rank);
    multiplier_.multiply(adapter.out, low, rows, {}, Emit::kAdd, x + (first - begin) * shape_.hidden, shape_.hidden);
    first = std::find_if(last, end, adapted);
  }
}

void Transformer::inject(const Batch& batch, float* kv) {
  check(batch);
  prepare_rotary(batch);
  const size_t per_layer = size_t{2} * shape_.kv_heads * shape_.head_dim;
  for (int layer = 0; layer < layer_count(); ++layer) {
    store(batch, layer, kv + layer * per_layer, per_layer * layer_count());
  }
}

void Transformer::move(std::span<const int32_t> pages, std::span<const int32_t> sources, int first) {
  check_pages(pages);
  const int64_t slots = std::min<int64_t>(std::ssize(pages) * kPage, kMaxSlots);
  require(first >= 0 && first + std::ssize(sources) <= slots, "a target slot has no page");
  for (const int32_t source : sources) require(source >= 0 && source < slots, "a source slot has no page");
  machine_.pool.run(layer_count() * shape_.kv_heads, [&](int task, int) {
    const HeadCache cache = head_cache(task / shape_.kv_heads, task % shape_.kv_heads, pages.data());
    for (int i = 0; i < std::ssize(sources); ++i) {
      if (sources[i] != first + i) (cache.half ? move_slot<Half> : move_slot<float>)(cache, sources[i], first + i);
    }
  });
}

void Transformer::check_pages(std::span<const int32_t> pages) const {
  for (const int32_t page : pages) require(page >= 0 && page < cache_.pages, "a page is outside the cache");
}

void Transformer::check(const Batch& batch) const {
  check_pages(batch.pages);
  for (const Row& row : batch.rows) {
    require(row.table >= 0 && row.table < std::ssize(batch.pages), "a row's table is outside the page list");
    const int64_t slots = std::min<int64_t>((std::ssize(batch.pages) - row.table) * kPage, kMaxSlots);
    require(row.position >= 0, "a row's position is negative");
    require(row.slot >= 0 && row.slot < slots, "a row's slot has no page");
    require(row.kv_len >= 0 && row.kv_len <= slots && visible_end(row) <= slots, "a row sees a slot that has no page");
    require(visible_end(row) > 0, "a row sees nothing");
  }
}

void Transformer::prepare_rotary(const Batch& batch) {
  const size_t pairs = shape_.frequencies.size();
  float* table = rotary_.reserve(batch.rows.size() * 2 * pairs);
  for (const Row& row : batch.rows) {
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(row.position) * shape_.frequencies[i];
      table[i] = std::cos(angle) * shape_.rotary_scale;
      table[pairs + i] = std::sin(angle) * shape_.rotary_scale;
    }
    table += 2 * pairs;
  }
}

// Cuts the rows into attention tasks, and gives each thread room for the largest.
void Transformer::prepare_attention(const Batch& batch) {
  const int heads = shape_.heads / shape_.kv_heads, threads = machine_.pool.threads();
  const int even_spans = threads / std::gcd(threads, shape_.kv_heads);  // so many give each thread as many tasks
  const int even_rows = pieces(static_cast<int>(batch.rows.size()), even_spans);
  const int most_rows = std::max(1, std::min(even_rows, kQueriesPerTask / heads));
  int end = 0;
  spans_.clear();
  for (int row = 0; row < std::ssize(batch.rows); ++row) {
    end = std::max(end, static_cast<int>(visible_end(batch.rows[row])));
    const bool joins = row > 0 && batch.rows[row].table == batch.rows[row - 1].table && spans_.back().count < most_rows;
    if (!joins) spans_.push_back({row, 0});
    ++spans_.back().count;
  }
  floats_per_thread_ = size_t{1} * most_rows * heads * (2 * round_up(shape_.head_dim, kTile) + round_up(end, kPage));
  attention_.reserve(floats_per_thread_ * machine_.pool.threads());
}

// The per-head norm and the rotary embedding.
void Transformer::finish_head(float* head, const float* norm, bool rotary, int row) const {
  if (norm) machine_.kernels.rms_norm(head, norm, shape_.eps, shape_.head_dim, head);
  if (!rotary) return;
  const size_t pairs = shape_.frequencies.size();
  const float* cosines = rotary_.data() + row * 2 * pairs;
  const float* sines = cosines + pairs;
  for (size_t i = 0; i < pairs; ++i) {
    const float a = head[i], b = head[pairs + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[pairs + i] = b * cosines[i] + a * sines[i];
  }
}

// Each row of `keys` holds all its keys, then all its values. One task per head: rows share cache lines.
void Transformer::store(const Batch& batch, int layer, float* keys, size_t row_stride) {
  machine_.pool.run(shape_.kv_heads, [&](int kv_head, int) {
    for (int index = 0; index < std::ssize(batch.rows); ++index) {
      const Row& row = batch.rows[index];
      float* key = keys + index * row_stride + kv_head * shape_.head_dim;
      finish_head(key, layers_[layer].key_norm, layers_[layer].rotary, index);
      machine_.kernels.store(head_cache(layer, kv_head, batch.pages.data() + row.table), row.slot, key,
                             key + shape_.kv_heads * shape_.head_dim);
    }
  });
}

void Transformer::attend(const Batch& batch, int layer, const float* qkv, float* out) {
  const int heads = shape_.heads / shape_.kv_heads, spans = static_cast<int>(spans_.size());
  const size_t head_dim = shape_.head_dim, width = round_up(shape_.head_dim, kTile);
  const float usual = 1 / std::sqrt(static_cast<float>(head_dim));

  machine_.pool.run(shape_.kv_heads * spans, [&](int task, int thread) {
    const int kv_head = task / spans;
    const RowSpan span = spans_[task % spans];
    const int count = span.count * heads;
    const auto row_of = [&](int query) { return span.first + query / heads; };
    const auto head_of = [&](int query) { return (kv_head * heads + query % heads) * head_dim; };
    float* queries = attention_.data() + thread * floats_per_thread_;
    float* results = queries + count * width;

    for (int query = 0; query < count; ++query) {
      const float* raw = qkv + static_cast<size_t>(row_of(query)) * shape_.qkv_width() + head_of(query);
      float* finished = std::copy_n(raw, head_dim, queries + query * head_dim) - head_dim;
      finish_head(finished, layers_[layer].query_norm, layers_[layer].rotary, row_of(query));
      const auto spans_before = static_cast<float>(batch.rows[row_of(query)].position / shape_.query_span);
      const float scale = shape_.query_growth ? usual * (1 + shape_.query_growth * std::log1p(spans_before)) : usual;
      for (size_t i = 0; i < head_dim; ++i) finished[i] *= scale;
    }
    const Row* rows = &batch.rows[span.first];
    machine_.kernels.attend({
        .cache = head_cache(layer, kv_head, batch.pages.data() + rows->table),
        .rows = rows,
        .row_count = span.count,
        .heads = heads,
        .queries = queries,
        .scores = results + count * width,
        .out = results,
    });
    for (int query = 0; query < count; ++query) {
      std::copy_n(results + query * width, head_dim, out + row_of(query) * head_dim * shape_.heads + head_of(query));
    }
  });
}

HeadCache Transformer::head_cache(int layer, int kv_head, const int32_t* pages) const {
  const size_t per_head = head_elements(shape_.head_dim), element_bytes = cache_.half ? sizeof(Half) : sizeof(float);
  return {
      .first_page =
          static_cast<std::byte*>(cache_.data) + (layer * shape_.kv_heads + kv_head) * per_head * element_bytes,
      .page_stride = layers_.size() * shape_.kv_heads * per_head,
      .pages = pages,
      .head_dim = shape_.head_dim,
      .half = cache_.half,
  };
}

}  // namespace unmask
