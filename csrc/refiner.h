// The block denoiser's head: from a slot's state and the candidate token in it, the probabilities of the next token.
//
// A draft tree calls it once for each depth, on a few rows, so its cost would otherwise be the interpreter's.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"
#include "sampler.h"

namespace unmask {

// A token that followed an earlier occurrence of the text's end.
struct Guess {
  int32_t token;
  int length;  // of that occurrence
  float probability;
};

// One node of the tree. Vectors are as wide as the denoiser.
struct Candidate {
  const float* memory;    // of the path before it; null at the root
  const float* embedded;  // its token's embedding, then that of each guess
  std::vector<Guess> guesses;
};

struct Prediction {
  int32_t token;
  float probability;
};

struct RefinerWeights {
  struct Step {
    const float* norm;
    Mlp mlp;
  };

  int width;
  int guesses;                  // the most that a candidate has
  int lengths;                  // that a guess can have, where zero is no guess
  const float* by_length;       // [guesses][lengths][width]
  const float* by_probability;  // [guesses][width]
  Matrix path;                  // from the memory, the token and the best guess
  std::vector<Step> steps;
  Norm norm;
  Matrix gate;  // a query for the guesses, then odds: of copying each, of the shortlist, and of any other token
  Matrix head;
  std::span<const int32_t> shortlist;
};

class Refiner {
 public:
  Refiner(Machine& machine, RefinerWeights weights);

  // memories[candidates][width] receives what each one's children start from. Its list holds the `named` likeliest
  // tokens of the shortlist, and its guesses.
  std::vector<std::vector<Prediction>> refine(const float* slot, std::span<const Candidate> candidates, int named,
                                              float* memories);

  const RefinerWeights& weights() const { return weights_; }

 private:
  void open(const float* slot, const Candidate& candidate, float* x, float* path) const;
  void weigh_gates(const Candidate& candidate, float* asked) const;
  std::vector<Prediction> probabilities(const Candidate& candidate, const float* gates, const float* logits, int named);
  int gate_width() const { return weights_.width + weights_.guesses + 2; }

  RefinerWeights weights_;
  Multiplier multiplier_;
  Sampler sampler_;
  Scratch<float> path_, inner_, asked_, logits_, logprobs_;
  Scratch<int32_t> places_;
};

}  // namespace unmask
