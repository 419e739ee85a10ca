#include "attender.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace unmask {
namespace {

// Queries that share one sweep of a head's cache. More would leave too few tasks to go round.
constexpr int kQueriesPerTask = 24;

HeadCache head_cache(const Batch& batch, int64_t table, const SelfAttention& layer, int kv_head) {
  const size_t element_bytes = layer.cache.half ? sizeof(Half) : sizeof(float);
  return {
      .first_page = static_cast<std::byte*>(layer.cache.data) + element_bytes * kv_head * head_elements(layer.head_dim),
      .page_stride = layer.cache.page_stride,
      .pages = (layer.window ? batch.window_pages : batch.pages).data() + table,
      .head_dim = layer.head_dim,
      .half = layer.cache.half,
  };
}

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

void Attender::check(const SelfAttention& layer) const {
  require(layer.heads % layer.kv_heads == 0, "heads must be a multiple of kv_heads");
  require(layer.window >= 0 && growth_.span > 0, "a window or a span is out of range");
  require(layer.rope >= -1 && layer.rope < std::ssize(ropes_), "there is no such rotary embedding");
  require(layer.rope < 0 || 2 * std::ssize(ropes_[layer.rope].frequencies) <= layer.head_dim,
          "there are too many rotary frequencies");
}

void Attender::prepare(const Batch& batch) {
  size_t size = 0;
  turn_starts_.clear();
  for (const Rope& rope : ropes_) {
    turn_starts_.push_back(size);
    size += batch.rows.size() * 2 * rope.frequencies.size();
  }
  float* table = turns_.reserve(size);
  for (const Rope& rope : ropes_) {
    const size_t pairs = rope.frequencies.size();
    for (const Row& row : batch.rows) {
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(row.position) * rope.frequencies[i];
        table[i] = std::cos(angle) * rope.scale;
        table[pairs + i] = std::sin(angle) * rope.scale;
      }
      table += 2 * pairs;
    }
  }
}

// One task per head: rows share cache lines.
void Attender::store(const Batch& batch, const SelfAttention& layer, float* keys, size_t row_stride) {
  if (layer.kv == Kv::kBorrowed) return;
  machine_.pool.run(layer.kv_heads, [&](int kv_head, int) {
    for (int index = 0; index < std::ssize(batch.rows); ++index) {
      const Row& row = batch.rows[index];
      float* key = keys + index * row_stride + kv_head * layer.head_dim;
      float* value = key + layer.kv_heads * layer.head_dim;
      if (layer.kv == Kv::kTied) std::copy_n(key, layer.head_dim, value);
      if (layer.value_norm) machine_.kernels.rms_norm(value, nullptr, eps_, layer.head_dim, value);
      finish_head(layer, key, layer.key_norm, index);
      machine_.kernels.store(head_cache(batch, row.table, layer, kv_head), row.slot, key, value);
    }
  });
}

void Attender::attend(const Batch& batch, const SelfAttention& layer, const float* projected, float* out) {
  const size_t floats_per_thread = cut_into_spans(batch, layer);
  const int heads = layer.heads / layer.kv_heads, spans = static_cast<int>(spans_.size());
  const size_t head_dim = layer.head_dim, width = round_up(layer.head_dim, kTile);
  float* scratch = scratch_.reserve(floats_per_thread * machine_.pool.threads());

  machine_.pool.run(layer.kv_heads * spans, [&](int task, int thread) {
    const int kv_head = task / spans;
    const RowSpan span = spans_[task % spans];
    const int count = span.count * heads;
    const auto row_of = [&](int query) -> size_t { return span.first + query / heads; };
    const auto head_of = [&](int query) { return kv_head * heads + query % heads; };
    const auto raw = [&](int query) {
      return projected + row_of(query) * layer.width() + head_of(query) * layer.query_stride();
    };
    float* queries = scratch + thread * floats_per_thread;
    float* results = queries + count * width;

    for (int query = 0; query < count; ++query) {
      float* finished = std::copy_n(raw(query), head_dim, queries + query * head_dim) - head_dim;
      finish_head(layer, finished, layer.query_norm, row_of(query));
      const auto spans_before = static_cast<float>(batch.rows[row_of(query)].position / growth_.span);
      const float scale = growth_.beta ? layer.scale * (1 + growth_.beta * std::log1p(spans_before)) : layer.scale;
      for (size_t i = 0; i < head_dim; ++i) finished[i] *= scale;
    }
    const Row* rows = &batch.rows[span.first];
    machine_.kernels.attend({
        .cache = head_cache(batch, rows->table, layer, kv_head),
        .rows = rows,
        .row_count = span.count,
        .heads = heads,
        .queries = queries,
        .scores = results + count * width,
        .out = results,
        .window = layer.window,
    });
    for (int query = 0; query < count; ++query) {
      float* result = results + query * width;
      if (layer.gated) machine_.kernels.gate(Activation::kSigmoid, raw(query) + head_dim, layer.head_dim, result);
      std::copy_n(result, head_dim, out + row_of(query) * layer.mixed() + head_of(query) * head_dim);
    }
  });
}

void Attender::move(const Batch& sequence, const SelfAttention& layer, int kv_head, std::span<const int32_t> sources,
                    int first) {
  const HeadCache cache = head_cache(sequence, 0, layer, kv_head);
  for (int i = 0; i < std::ssize(sources); ++i) {
    if (sources[i] != first + i) (cache.half ? move_slot<Half> : move_slot<float>)(cache, sources[i], first + i);
  }
}

// Cuts the rows into tasks, and returns the room that a thread needs for the largest.
size_t Attender::cut_into_spans(const Batch& batch, const SelfAttention& layer) {
  const int heads = layer.heads / layer.kv_heads, threads = machine_.pool.threads();
  const int even_spans = threads / std::gcd(threads, layer.kv_heads);  // so many give each thread as many tasks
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
  return size_t{1} * most_rows * heads * (2 * round_up(layer.head_dim, kTile) + round_up(end, kPage));
}

// The per-head norm and the rotary embedding.
void Attender::finish_head(const SelfAttention& layer, float* head, const float* norm, int row) const {
  if (norm) machine_.kernels.rms_norm(head, norm, eps_, layer.head_dim, head);
  if (layer.rope < 0) return;
  const size_t pairs = ropes_[layer.rope].frequencies.size();
  const float* cosines = turns_.data() + turn_starts_[layer.rope] + row * 2 * pairs;
  const float* sines = cosines + pairs;
  for (size_t i = 0; i < pairs; ++i) {
    const float a = head[i], b = head[pairs + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[pairs + i] = b * cosines[i] + a * sines[i];
  }
}

}  // namespace unmask
