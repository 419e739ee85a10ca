// Attention over a paged cache: one sweep of the keys and one of the values for all rows of a task.
//
// A slot that a row cannot see gets a weight of exactly zero, and the sums run in slot order. So a node of
// a draft tree adds the same numbers in the same order as it would with its ancestors stored contiguously.
#pragma once

#include "products.h"
#include "rows.h"

namespace unmask {

template <class Isa>
class AttentionKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  using Products = ProductKernels<Isa>;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kSlotsAhead = 2 * kPage;  // that are prefetched: pages lie too far apart for the hardware

 public:
  static void store(const HeadCache& cache, int64_t slot, const float* key, const float* value) {
    cache.half ? store_as<Half>(cache, slot, key, value) : store_as<float>(cache, slot, key, value);
  }

  static void attend(const Attention& task) { task.cache.half ? attend_as<Half>(task) : attend_as<float>(task); }

 private:
  template <class Element>
  static UNMASK_INLINE Element* page_of(const HeadCache& cache, int64_t slot) {
    return static_cast<Element*>(cache.first_page) + cache.pages[slot / kPage] * cache.page_stride;
  }

  template <class Element>
  static void store_as(const HeadCache& cache, int64_t slot, const float* key, const float* value) {
    const int head_dim = cache.head_dim, column = slot % kPage;
    Element* keys = page_of<Element>(cache, slot);
    Element* values = keys + key_elements(head_dim) + column * kTile;
    for (int at = 0; at < head_dim; at += kLanes) {
      Element rounded[kLanes];
      S::store(S::load_some(key + at, head_dim - at), rounded);
      for (int i = 0; i < kLanes && at + i < head_dim; ++i) keys[(at + i) * kPage + column] = rounded[i];
      S::store(S::load_some(value + at, head_dim - at), values + at / kTile * kPage * kTile + at % kTile);
    }
  }

  template <class Element>
  static void attend_as(const Attention& task) {
    const HeadCache& cache = task.cache;
    const int head_dim = cache.head_dim, width = round_up(head_dim, kTile), queries = task.row_count * task.heads;
    int begin = INT32_MAX, end = 0;
    for (int r = 0; r < task.row_count; ++r) {
      const Row& row = task.rows[r];
      const int hidden = hidden_positions(task, row), first = hidden < row.kv_len ? hidden : row.kv_len;
      if (first < begin) begin = first / kPage * kPage;
      if (visible_end(row) > end) end = static_cast<int>(visible_end(row));
    }
    const int stride = round_up(end, kPage);
    const auto keys_of = [&](int slot) { return page_of<Element>(cache, slot); };
    const auto values_of = [&](int slot) { return keys_of(slot < end ? slot : end - 1) + key_elements(head_dim); };

    for (int slot = begin; slot < end; slot += kPage) {
      const int later = slot + kSlotsAhead;
      const Element* next = later < stride ? keys_of(later) : values_of(begin + later - stride);
      Products::template accumulate<false>(keys_of(slot), next, head_dim, task.queries, head_dim, queries,
                                           task.scores + slot, stride);
    }

    std::memset(task.out, 0, sizeof(float) * queries * width);
    for (int q = 0; q < queries; ++q) {
      const Row& row = task.rows[q / task.heads];
      softmax(row, hidden_positions(task, row), begin, stride, task.scores + size_t{1} * q * stride);
    }

    for (int slot = begin; slot < end; slot += kPage) {
      const Element* values = values_of(slot);
      const Element* next = values_of(slot + kSlotsAhead);
      const int depth = end - slot < kPage ? end - slot : kPage;
      for (int at = 0; at < width; at += kTile) {
        Products::template accumulate<true>(values + at * kPage, next + at * kPage, depth, task.scores + slot, stride,
                                            queries, task.out + at, width);
      }
    }
  }

  static UNMASK_INLINE int hidden_positions(const Attention& task, const Row& row) {
    return task.window && row.window_end > task.window ? static_cast<int>(row.window_end - task.window) : 0;
  }

  // Over slots [begin, count). A window counts positions: a tree's rows lie in later slots than theirs.
  static UNMASK_INLINE void softmax(const Row& row, int hidden, int begin, int count, float* scores) {
    const int kv_len = static_cast<int>(row.kv_len);
    for (int slot = kv_len; slot < count; ++slot) {
      if (slot - kv_len >= 64 || !(row.tree_mask >> (slot - kv_len) & 1)) scores[slot] = S::kMinusInfinity;
    }
    for (int slot = begin; slot < hidden && slot < kv_len; ++slot) scores[slot] = S::kMinusInfinity;
    uint64_t ancestors = row.tree_mask;
    for (int position = kv_len; position < hidden; ++position, ancestors &= ancestors - 1) {
      scores[kv_len + __builtin_ctzll(ancestors)] = S::kMinusInfinity;
    }
    const float largest = RowKernels<Isa>::largest(scores + begin, count - begin);

    // Position n is added to lane n % kLanes, wherever it is stored.
    const int whole = kv_len / kLanes * kLanes;
    Floats sums{};
    for (int slot = begin; slot < count; slot += kLanes) {
      const Floats weights = S::exp(S::load(scores + slot) - largest);
      S::store(weights, scores + slot);
      if (slot < whole) sums += weights;
    }
    float lanes[kLanes];
    S::store(sums, lanes);
    int seen = whole;
    for (; seen < kv_len; ++seen) lanes[seen % kLanes] += scores[seen];
    for (uint64_t bits = row.tree_mask; bits; bits &= bits - 1) {
      lanes[seen++ % kLanes] += scores[kv_len + __builtin_ctzll(bits)];
    }

    const float inverse = 1 / S::sum_lanes(S::load(lanes))[0];
    for (int slot = begin; slot < count; slot += kLanes) S::store(S::load(scores + slot) * inverse, scores + slot);
  }
};

}  // namespace unmask
