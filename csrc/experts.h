// A mixture of experts. Rows are gathered by expert, so a pass reads an expert's weights at most once.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"

namespace unmask {

// The best-scoring experts are chosen, and weighed by their scores times `scale`.
//
// Without preferences, the scores are the softmax of the router's outputs. With them, each is a sigmoid, and scores
// plus preferences choose: first groups, by the sum of their best two, then experts within those.
struct Experts {
  // For experts that are a branch of their own, with their own norms.
  struct Apart {
    const float* router_norm;
    const float* norm;
    const float* after_norm;
    const float* after_shared_norm;  // of the layer's MLP
    const float* scales;             // a further weight for each expert
  };

  Matrix router;
  const float* preferences;
  std::vector<Mlp> mlps;
  int chosen;
  int groups;
  int chosen_groups;
  float scale;
  bool normalised = true;               // the chosen scores are first made to sum to 1
  std::optional<Matrix> mlp_gate = {};  // the sigmoid of its one output weighs the layer's MLP
  std::optional<Apart> apart = {};

  int count() const { return static_cast<int>(mlps.size()); }
  void check(int hidden) const;
};

class Mixer {
 public:
  explicit Mixer(Machine& machine) : machine_(machine), multiplier_(machine) {}

  // Adds to each row of `sums`, which may be x, what its experts make of its norm, best expert first.
  void add(const Experts& experts, const float* x, int rows, Norm router_norm, Norm norm, Emit gating, float* sums);

 private:
  struct Choice {
    int expert;
    float weight;
    int place;  // of the row's copy among the gathered rows
  };

  // An expert, and the gathered rows that chose it.
  struct Queue {
    const Mlp* mlp;
    int first;
    int rows;
  };

  static void score(const Experts& experts, const float* logits, float* scores);
  static void choose(const Experts& experts, float* scores, Choice* choices);
  void route(const Experts& experts, const float* x, int rows, Norm norm);
  void form_queues(const Experts& experts, int places);
  void multiply(Matrix Mlp::* matrix, Operand x, Emit emit, float* out, int width);

  Machine& machine_;
  Multiplier multiplier_;
  std::vector<int> next_places_;
  std::vector<Queue> queues_;
  Scratch<Choice> choices_;
  Scratch<std::byte> gathered_;
  Scratch<float> scores_, activated_, results_;
};

}  // namespace unmask
