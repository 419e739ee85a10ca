#include "experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

namespace unmask {
namespace {

constexpr float kClosed = -std::numeric_limits<float>::infinity();

// Finite or infinitely good, so that even a row of NaNs chooses experts that exist.
float as_open(float merit) { return std::max(std::numeric_limits<float>::lowest(), merit); }

// Ties go to the first.
int take_best(float* merits, int count) {
  float* best = std::max_element(merits, merits + count);
  *best = kClosed;
  return static_cast<int>(best - merits);
}

float best_two(const float* merits, int count) {
  float best = kClosed, second = kClosed;
  for (int i = 0; i < count; ++i) {
    second = std::max(second, std::min(best, merits[i]));
    best = std::max(best, merits[i]);
  }
  return best + second;
}

}  // namespace

void Experts::check(int hidden) const {
  require(groups > 0 && count() % groups == 0 && count() / groups >= 1 + (groups > 1),
          "the experts do not form groups");
  require(chosen_groups > 0 && chosen_groups <= groups, "too many or too few groups are chosen");
  require(chosen > 0 && chosen <= count() / groups * chosen_groups, "too many or too few experts are chosen");
  require(router.has_shape(count(), hidden), "the router does not fit the experts");
  require(!mlp_gate || mlp_gate->has_shape(1, hidden), "the MLP's gate does not fit the shape");
  for (const Mlp& mlp : mlps) {
    require(mlp.fits(hidden) && mlp.width() == mlps[0].width(), "an expert does not fit the shape");
    require(mlp.gate_up.format == mlps[0].gate_up.format && mlp.down.format == mlps[0].down.format,
            "the experts differ in format");
  }
}

void Mixer::add(const Experts& experts, const float* x, int rows, Norm router_norm, Norm norm, Emit gating,
                float* sums) {
  require(int64_t{rows} * experts.chosen <= std::numeric_limits<int>::max(), "there are too many rows");
  const Mlp& any = experts.mlps[0];
  const int places = rows * experts.chosen, hidden = any.gate_up.inputs, width = any.width();
  route(experts, x, rows, router_norm);
  form_queues(experts, places);
  const auto choices_of = [&](int row) { return std::span(choices_.data() + row * experts.chosen, experts.chosen); };

  const Operand inputs = multiplier_.prepare(any.gate_up, x, rows, norm);
  std::byte* gathered = gathered_.reserve(places * inputs.row_bytes);
  machine_.pool.run(rows, [&](int row, int) {
    for (const Choice& choice : choices_of(row)) {
      std::memcpy(gathered + choice.place * inputs.row_bytes, inputs.row(row), inputs.row_bytes);
    }
  });

  float* activated = activated_.reserve(static_cast<size_t>(places) * width);
  float* results = results_.reserve(static_cast<size_t>(places) * hidden);
  multiply(&Mlp::gate_up, {gathered, inputs.row_bytes}, gating, activated, width);
  multiply(&Mlp::down, multiplier_.prepare(any.down, activated, places, {}), Emit::kStore, results, hidden);

  machine_.pool.run(rows, [&](int row, int) {
    float* sum = sums + static_cast<size_t>(row) * hidden;
    for (const Choice& choice : choices_of(row)) {
      const float weight = choice.weight, *result = results + static_cast<size_t>(choice.place) * hidden;
      for (int i = 0; i < hidden; ++i) sum[i] += weight * result[i];
    }
  });
}

void Mixer::route(const Experts& experts, const float* x, int rows, Norm norm) {
  const size_t count = experts.count(), room = 2 * count + experts.groups;
  float* logits = results_.reserve(rows * count);
  float* scores = scores_.reserve(machine_.pool.threads() * room);
  Choice* choices = choices_.reserve(static_cast<size_t>(rows) * experts.chosen);
  multiplier_.multiply(experts.router, x, rows, norm, Emit::kStore, logits, experts.count());
  machine_.pool.run(rows, [&](int row, int thread) {
    float* own = scores + thread * room;
    score(experts, logits + row * count, own);
    choose(experts, own, choices + row * experts.chosen);
  });
}

// A softmax is left to be divided by its sum.
void Mixer::score(const Experts& experts, const float* logits, float* scores) {
  const float largest = *std::max_element(logits, logits + experts.count());
  for (int expert = 0; expert < experts.count(); ++expert) {
    scores[expert] = experts.preferences ? 1 / (1 + std::exp(-logits[expert])) : std::exp(logits[expert] - largest);
  }
}

// `scores` is followed by room for a merit of each expert and of each group.
void Mixer::choose(const Experts& experts, float* scores, Choice* choices) {
  const int count = experts.count(), size = count / experts.groups;
  float *merits = scores + count, *groups = merits + count;
  for (int expert = 0; expert < count; ++expert) {
    merits[expert] = as_open(scores[expert] + (experts.preferences ? experts.preferences[expert] : 0));
  }
  for (int group = 0; group < experts.groups; ++group) groups[group] = as_open(best_two(merits + group * size, size));
  for (int i = 0; i < experts.chosen_groups; ++i) take_best(groups, experts.groups);
  for (int group = 0; group < experts.groups; ++group) {
    if (const bool taken = groups[group] == kClosed; !taken) std::fill_n(merits + group * size, size, kClosed);
  }

  float total = 1e-20f;
  for (Choice& choice : std::span(choices, experts.chosen)) {
    choice.expert = take_best(merits, count);
    total += scores[choice.expert];
  }
  if (!experts.normalised) total = experts.preferences ? 1 : std::accumulate(scores, scores + count, 0.0f);
  for (Choice& choice : std::span(choices, experts.chosen)) {
    choice.weight = scores[choice.expert] / total * experts.scale;
    if (experts.apart) choice.weight *= experts.apart->scales[choice.expert];
  }
}

// A counting sort of the choices by expert.
void Mixer::form_queues(const Experts& experts, int places) {
  const std::span choices(choices_.data(), places);
  next_places_.assign(experts.count(), 0);
  for (const Choice& choice : choices) ++next_places_[choice.expert];
  queues_.clear();
  for (int expert = 0, first = 0; expert < experts.count(); ++expert) {
    const int rows = std::exchange(next_places_[expert], first);
    if (rows) queues_.push_back({&experts.mlps[expert], first, rows});
    first += rows;
  }
  for (Choice& choice : choices) choice.place = next_places_[choice.expert]++;
}

// One job for all experts: most have only a row or two.
void Mixer::multiply(Matrix Mlp::* matrix, Operand x, Emit emit, float* out, int width) {
  const int tiles = (queues_[0].mlp->*matrix).tile_count;
  machine_.pool.run(static_cast<int>(queues_.size()) * tiles, [&](int task, int) {
    const Queue& queue = queues_[task / tiles];
    float* own = out + static_cast<size_t>(queue.first) * width;
    machine_.kernels.multiply((queue.mlp->*matrix).times(machine_, x.row(queue.first), queue.rows, emit, own, width),
                              task % tiles);
  });
}

}  // namespace unmask
