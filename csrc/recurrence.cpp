#include "recurrence.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace unmask {
namespace {

constexpr float kLengthEps = 1e-6f;  // where queries and keys are given a length of 1

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// What a task keeps of each row: its query and key, then for each of its value heads the value padded to tiles.
int padded_values(const DeltaRule& rule) { return round_up(rule.value_dim, kTile); }
size_t task_width(const DeltaRule& rule) {
  return 2 * rule.key_dim + size_t{1} * rule.value_heads / rule.key_heads * padded_values(rule);
}

}  // namespace

void Recurrence::prepare(const Batch& batch) {
  sequences_.clear();
  for (int row = 0; row < std::ssize(batch.rows); ++row) {
    if (row == 0 || batch.rows[row].table != batch.rows[row - 1].table) sequences_.push_back({row, row, row, {}});
    ++sequences_.back().end;
  }
  require(sequences_.size() == batch.states.size(), "each sequence needs its states");
  steps_.resize(batch.rows.size());
  for (size_t index = 0; index < sequences_.size(); ++index) {
    sequences_[index].states = batch.states[index];
    prepare_sequence(batch.rows, sequences_[index]);
  }
}

void Recurrence::prepare_sequence(std::span<const Row> rows, Sequence& sequence) {
  for (int at = sequence.first; at < sequence.end; ++at) {
    const Row& row = rows[at];
    const int node = at - sequence.causal_end;
    const bool causal = node == 0 && !row.tree_mask && row.kv_len == row.slot + 1;
    const bool in_tree = row.kv_len == row.slot - node && node < 64 && row.tree_mask >> node == 1;
    require(row.slot == rows[sequence.first].slot + at - sequence.first && (causal || in_tree),
            "a recurrent layer takes only causal rows, and then a tree");
    const uint64_t ancestors = in_tree ? row.tree_mask ^ uint64_t{1} << node : 0;
    const int parent = sequence.causal_end - 1 + static_cast<int>(std::bit_width(ancestors));
    steps_[at] = {parent < sequence.first ? -1 : parent, -1, node};
    if (parent >= sequence.first) steps_[parent].last_child = at;
    sequence.causal_end += causal;
  }
  // A last child takes over its parent's buffer, so that a chain stays in the nearest cache.
  for (int at = sequence.causal_end; at < sequence.end; ++at) {
    const int parent = steps_[at].parent;
    if (parent >= sequence.causal_end && steps_[parent].last_child == at) steps_[at].buffer = steps_[parent].buffer;
  }
}

void Recurrence::run(const DeltaRule& rule, const float* projected, size_t row_stride, float* out) {
  size_t floats_per_thread = 0;
  for (const Sequence& sequence : sequences_) {
    const size_t tree_tiles = size_t{1} * (sequence.end - sequence.causal_end) * rule.key_dim * kTile;
    const size_t rows = (sequence.end - sequence.first) * task_width(rule);
    floats_per_thread = std::max(floats_per_thread, (tree_tiles + rows + kTile - 1) / kTile * kTile);
  }
  float* scratch = scratch_.reserve(floats_per_thread * machine_.pool.threads());
  machine_.pool.run(static_cast<int>(sequences_.size()) * rule.key_heads, [&](int task, int thread) {
    const Sequence& sequence = sequences_[task / rule.key_heads];
    const float* from = rule.states.data + sequence.states.from * rule.states.stride;
    float* to = rule.states.data + sequence.states.to * rule.states.stride;
    run_task({rule, sequence, task % rule.key_heads, projected, row_stride, from, to},
             scratch + thread * floats_per_thread, out);
  });
}

// The convolution's input `back` places before a row, along the row's own path.
const float* Recurrence::earlier_input(const Task& task, int row, int back) const {
  for (; back > 0 && row >= 0; --back) row = steps_[row].parent;
  if (row >= 0) return task.projected + row * task.row_stride;
  const DeltaRule& rule = task.rule;
  return task.from + rule.state_elements() - size_t{1} * (back + 1) * rule.channels();
}

// Some channels of every row of the task. Their last inputs go into the new state.
void Recurrence::convolve(const Task& task, int first, int count, float* out, size_t out_stride) const {
  const DeltaRule& rule = task.rule;
  const Sequence& sequence = task.sequence;
  for (int row = sequence.first; row < sequence.end; ++row, out += out_stride) {
    std::fill_n(out, count, 0.0f);
    for (int tap = 0; tap < rule.taps; ++tap) {
      const float* input = earlier_input(task, row, rule.taps - 1 - tap) + first;
      const float* weights = rule.convolution + size_t{1} * tap * rule.channels() + first;
      for (int i = 0; i < count; ++i) out[i] += weights[i] * input[i];
    }
    machine_.kernels.gate(Activation::kSigmoid, out, count, out);
  }
  if (sequence.causal_end == sequence.first) return;
  for (int back = rule.taps - 2; back >= 0; --back) {  // oldest first, in case the two states are one
    float* kept = task.to + rule.state_elements() - size_t{1} * (back + 1) * rule.channels();
    std::memcpy(kept + first, earlier_input(task, sequence.causal_end - 1, back) + first, sizeof(float) * count);
  }
}

void Recurrence::run_task(const Task& task, float* scratch, float* out) const {
  const Kernels& kernels = machine_.kernels;
  const DeltaRule& rule = task.rule;
  const Sequence& sequence = task.sequence;
  const int key_dim = rule.key_dim, value_dim = rule.value_dim, group = rule.value_heads / rule.key_heads;
  const size_t width = task_width(rule), tile_size = size_t{1} * key_dim * kTile;
  float* buffers = scratch;
  float* rows = buffers + (sequence.end - sequence.causal_end) * tile_size;
  const auto query_of = [&](int row) { return rows + (row - sequence.first) * width; };

  convolve(task, task.head * key_dim, key_dim, rows, width);
  convolve(task, (rule.key_heads + task.head) * key_dim, key_dim, rows + key_dim, width);
  const float root = 1 / std::sqrt(static_cast<float>(key_dim));
  for (int row = sequence.first; row < sequence.end; ++row) {
    float *query = query_of(row), *key = query + key_dim;
    kernels.rms_norm(query, nullptr, kLengthEps / key_dim, key_dim, query);
    kernels.rms_norm(key, nullptr, kLengthEps / key_dim, key_dim, key);
    for (int i = 0; i < key_dim; ++i) query[i] *= root * root;
    for (int i = 0; i < key_dim; ++i) key[i] *= root;
    std::fill(key + key_dim, query + width, 0.0f);
  }

  for (int member = 0; member < group; ++member) {
    const int head = task.head * group + member;
    const size_t values_at = 2 * key_dim + member * padded_values(rule);
    convolve(task, 2 * rule.key_heads * key_dim + head * value_dim, value_dim, rows + values_at, width);

    // A column of the matrix depends on no other, so one tile goes through all the rows while it is in the cache.
    for (int column = 0; column < value_dim; column += kTile) {
      const size_t tile = head * rule.matrix_elements() + size_t{1} * column * key_dim;
      const auto left_by = [&](int row) {
        return row < sequence.causal_end ? task.to + tile : buffers + steps_[row].buffer * tile_size;
      };
      for (int row = sequence.first; row < sequence.end; ++row) {
        const Step& step = steps_[row];
        const float* rates = task.projected + row * task.row_stride + rule.rates_at();
        const float fading =
            rule.decay_rates[head] * softplus(rates[rule.value_heads + head] + rule.decay_shifts[head]);
        kernels.delta_step({
            .from = step.parent < 0 ? task.from + tile : left_by(step.parent),
            .to = row < sequence.causal_end || step.last_child >= 0 ? left_by(row) : nullptr,
            .depth = key_dim,
            .query = query_of(row),
            .key = query_of(row) + key_dim,
            .values = query_of(row) + values_at + column,
            .decay = fading > 60 ? 0 : std::exp(-fading),  // never a denormal
            .strength = 1 / (1 + std::exp(-rates[head])),
        });
      }
    }

    for (int row = sequence.first; out && row < sequence.end; ++row) {
      float* own = out + size_t{1} * row * rule.mixed() + head * value_dim;
      const float* gates = task.projected + row * task.row_stride + rule.channels() + head * value_dim;
      kernels.rms_norm(query_of(row) + values_at, rule.norm, eps_, value_dim, own);
      kernels.gate(Activation::kSilu, gates, value_dim, own);
    }
  }
}

}  // namespace unmask
