// Gated delta-rule layers: all that lies between their projections.
//
// A sequence's causal rows advance its state. The rows of a draft tree, which may follow them, each go on from their
// parent's state in scratch memory and leave nothing behind; those that are accepted are replayed. Every row takes
// the same single step, so its bits do not depend on how the text was cut into passes.
#pragma once

#include <vector>

#include "batch.h"
#include "matrix.h"

namespace unmask {

// One layer's share of the numbered states. Each is the value heads' matrices in tiles,
// [value_heads][value_dim / kTile][key_dim][kTile], then the convolution's last inputs, [taps - 1][channels].
struct States {
  float* data;
  int64_t count;
  size_t stride;
};

// A projected row holds queries, keys, values and the output's gates; then, from `rates_at`, strengths and decays.
struct DeltaRule {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int taps;
  Matrix rates;
  const float* convolution;  // [taps][channels]
  const float* decay_shifts;
  const float* decay_rates;
  const float* norm;  // per value head
  States states;

  int mixed() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_heads * key_dim + mixed(); }
  int projected() const { return channels() + mixed(); }
  int rates_at() const { return round_up(projected(), kTile); }
  int width() const { return rates_at() + round_up(2 * value_heads, kTile); }
  size_t matrix_elements() const { return size_t{1} * key_dim * round_up(value_dim, kTile); }
  size_t state_elements() const { return value_heads * matrix_elements() + size_t{1} * (taps - 1) * channels(); }
};

class Recurrence {
 public:
  Recurrence(Machine& machine, float eps) : machine_(machine), eps_(eps) {}

  // Must come before `run` is called with these rows.
  void prepare(const Batch& batch);

  // With no `out`, it only advances the states.
  void run(const DeltaRule& rule, const float* projected, size_t row_stride, float* out);

 private:
  struct Sequence {
    int first;
    int causal_end;
    int end;
    StateMove states;
  };

  struct Step {
    int parent;      // a row, or -1 for the state that the sequence came with
    int last_child;  // or -1
    int buffer;      // where a tree's row leaves its tile for its children
  };

  // One key head of one sequence.
  struct Task {
    const DeltaRule& rule;
    const Sequence& sequence;
    int head;
    const float* projected;
    size_t row_stride;
    const float* from;
    float* to;
  };

  void prepare_sequence(std::span<const Row> rows, Sequence& sequence);
  const float* earlier_input(const Task& task, int row, int back) const;
  void convolve(const Task& task, int first, int count, float* out, size_t out_stride) const;
  void run_task(const Task& task, float* scratch, float* out) const;

  Machine& machine_;
  float eps_;
  std::vector<Sequence> sequences_;
  std::vector<Step> steps_;
  Scratch<float> scratch_;
};

}  // namespace unmask
