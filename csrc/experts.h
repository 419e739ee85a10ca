// A mixture of experts. Rows are gathered by expert, so a pass reads an expert's weights at most once.
#pragma once

#include <vector>

#include "matrix.h"

namespace unmask {

// An expert's score is the sigmoid of the router's output. Scores plus preferences choose: first groups, by the sum of
// their best two, then experts within those. The scores alone weigh the chosen, normalised to sum to `scale`.
struct Experts {
  Matrix router;
  const float* preferences;
  std::vector<Mlp> mlps;
  int chosen;
  int groups;
  int chosen_groups;
  float scale;

  int count() const { return static_cast<int>(mlps.size()); }
  void check(int hidden) const;
};

class Mixer {
 public:
  explicit Mixer(Machine& machine) : machine_(machine), multiplier_(machine) {}

  // Adds to each row of x what its experts make of its norm, best expert first.
  void add(const Experts& experts, float* x, int rows, Norm norm);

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
