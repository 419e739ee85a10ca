#include "refiner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace unmask {

Refiner::Refiner(Machine& machine, RefinerWeights weights)
    : weights_(std::move(weights)), multiplier_(machine), sampler_(machine.kernels) {
  const int width = weights_.width;
  require(weights_.path.has_shape(width, 3 * width), "the path's matrix does not fit the width");
  require(weights_.gate.has_shape(gate_width(), width), "the gate does not fit the width");
  require(weights_.head.has_shape(std::ssize(weights_.shortlist), width), "the head does not fit the shortlist");
  for (const auto& step : weights_.steps) require(step.mlp.fits(width), "an MLP does not fit the width");
}

std::vector<std::vector<Prediction>> Refiner::refine(const float* slot, std::span<const Candidate> candidates,
                                                     int named, float* memories) {
  const int rows = std::ssize(candidates), width = weights_.width, listed = std::ssize(weights_.shortlist);
  require(named > 0 && named <= listed, "too many or too few to name");
  float* x = memories;
  float* path = path_.reserve(candidates.size() * 3 * width);
  for (size_t row = 0; row < candidates.size(); ++row) {
    open(slot, candidates[row], x + row * width, path + row * 3 * width);
  }
  multiplier_.multiply(weights_.path, path, rows, {}, Emit::kAdd, x, width);
  for (const auto& [norm, mlp] : weights_.steps) {
    float* inner = inner_.reserve(candidates.size() * mlp.width());
    multiplier_.multiply(mlp.gate_up, x, rows, {norm, weights_.norm.eps}, Emit::kSwiGlu, inner, mlp.width());
    multiplier_.multiply(mlp.down, inner, rows, {}, Emit::kAdd, x, width);
  }

  float* asked = asked_.reserve(candidates.size() * gate_width());
  float* logits = logits_.reserve(candidates.size() * listed);
  multiplier_.multiply(weights_.gate, x, rows, weights_.norm, Emit::kStore, asked, gate_width());
  multiplier_.multiply(weights_.head, x, rows, weights_.norm, Emit::kStore, logits, listed);
  std::vector<std::vector<Prediction>> lists;
  for (const Candidate& candidate : candidates) {
    weigh_gates(candidate, asked);
    lists.push_back(probabilities(candidate, asked + width, logits, named));
    const float scale = 1 / std::sqrt(std::inner_product(x, x + width, x, 0.0f) / width + weights_.norm.eps);
    std::transform(x, x + width, x, [&](float value) { return value * scale; });
    x += width, asked += gate_width(), logits += listed;
  }
  return lists;
}

// The slot's state with what is known of each guess, and the three vectors that the path's matrix takes.
void Refiner::open(const float* slot, const Candidate& candidate, float* x, float* path) const {
  const size_t width = weights_.width;
  require(std::ssize(candidate.guesses) <= weights_.guesses, "there are too many guesses");
  std::copy_n(slot, width, x);
  for (int rank = 0; rank < weights_.guesses; ++rank) {
    const Guess guess = rank < std::ssize(candidate.guesses) ? candidate.guesses[rank] : Guess{};
    require(guess.length >= 0 && guess.length < weights_.lengths, "a guess's length is out of range");
    const float* by_length = weights_.by_length + (static_cast<size_t>(rank) * weights_.lengths + guess.length) * width;
    const float* by_probability = weights_.by_probability + rank * width;
    for (size_t i = 0; i < width; ++i) x[i] += by_length[i] + guess.probability * by_probability[i];
  }
  std::fill_n(path, 3 * width, 0.0f);
  if (candidate.memory) std::copy_n(candidate.memory, width, path);
  std::copy_n(candidate.embedded, (candidate.guesses.empty() ? 1 : 2) * width, path + width);
}

// Turns the odds after the query into probabilities. A guess's odds grow with its likeness to the query.
void Refiner::weigh_gates(const Candidate& candidate, float* asked) const {
  const size_t width = weights_.width, present = candidate.guesses.size();
  const std::span gates(asked + width, asked + gate_width());
  for (size_t rank = 0; rank < present; ++rank) {
    const float likeness = std::inner_product(asked, asked + width, candidate.embedded + (1 + rank) * width, 0.0f);
    gates[rank] += likeness / std::sqrt(static_cast<float>(width));
  }
  std::fill(gates.begin() + present, gates.begin() + weights_.guesses, -INFINITY);
  const float largest = *std::max_element(gates.begin(), gates.end());
  float total = 0;
  for (float& gate : gates) total += gate = std::exp(gate - largest);
  for (float& gate : gates) gate /= total;
}

std::vector<Prediction> Refiner::probabilities(const Candidate& candidate, const float* gates, const float* logits,
                                               int named) {
  const std::span places(places_.reserve(named), named);
  float* logprobs = logprobs_.reserve(named);
  sampler_.rank({logits, weights_.shortlist.size()}, places, logprobs);
  std::vector<Prediction> list;
  for (const int32_t place : places) {
    list.push_back({weights_.shortlist[place], std::exp(*logprobs++) * gates[weights_.guesses]});
  }
  for (const Guess& guess : candidate.guesses) {
    const auto same = std::find_if(list.begin(), list.end(), [&](Prediction own) { return own.token == guess.token; });
    (same == list.end() ? list.emplace_back(Prediction{guess.token, 0}) : *same).probability += *gates++;
  }
  return list;
}

}  // namespace unmask
