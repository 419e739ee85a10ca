#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

namespace unmask {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr float kColdest = 1e-6f;  // anything colder is greedy
constexpr int kStretch = 256;      // of logits. Few stretches hold one of the likeliest
constexpr double kLn2 = 0.6931471805599453;
constexpr double kMaxNoise = 33 * kLn2;

// The top half of the token-th output of SplitMix64.
uint32_t random_bits(uint64_t key, int token) {
  uint64_t z = key + (static_cast<uint64_t>(token) + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return static_cast<uint32_t>((z ^ z >> 31) >> 32);
}

double gumbel_from(uint32_t bits) { return -std::log(-std::log((bits + 0.5) * 0x1p-32)); }

// Most tokens cannot win with any noise, and most others not with their leading bits. Few need a logarithm.
int noisy_argmax(std::span<const float> logits, int likeliest, float cutoff, const Draw& draw) {
  const double sharpness = 1.0 / draw.temperature;
  int winner = likeliest;
  double best = gumbel(draw.key, likeliest);
  for (int token = 0; token < std::ssize(logits); ++token) {
    const double scaled = (static_cast<double>(logits[token]) - logits[likeliest]) * sharpness;
    if (logits[token] < cutoff || scaled + kMaxNoise < best) continue;
    const uint32_t bits = random_bits(draw.key, token);
    if (scaled + (std::countl_one(bits) + 1) * kLn2 < best) continue;
    if (const double score = scaled + gumbel_from(bits); score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

double gumbel(uint64_t key, int token) { return gumbel_from(random_bits(key, token)); }

void restrict_to(std::span<float> logits, const uint8_t* allowed) {
  for (size_t token = 0; token < logits.size(); ++token) {
    const uint32_t keep = allowed[token] ? ~0u : 0;  // in bits, so that there is no branch to mispredict
    const uint32_t bits = (std::bit_cast<uint32_t>(logits[token]) & keep) | (std::bit_cast<uint32_t>(kNever) & ~keep);
    logits[token] = std::bit_cast<float>(bits);
  }
}

Pick Sampler::pick(std::span<float> logits, const Draw& draw) {
  const int count = static_cast<int>(logits.size());
  float largest = kernels_.largest(logits.data(), count);
  SoftmaxSums sums = kernels_.softmax_sums(logits.data(), count, largest, 1);
  if (!std::isfinite(largest) || !std::isfinite(sums.total)) return {-1, 0, 0};

  const bool greedy = draw.temperature < kColdest;
  const float temperature = greedy ? 1 : draw.temperature;
  const float lowest = greedy && !draw.shaped ? kNever : cutoff(logits, largest, temperature, draw);
  int token = static_cast<int>(std::find(logits.begin(), logits.end(), largest) - logits.begin());
  if (!greedy) token = noisy_argmax(logits, token, lowest, draw);
  if (draw.shaped && (temperature != 1 || lowest > kNever)) {
    for (float& logit : logits) logit = ((logit < lowest ? kNever : logit) - largest) / temperature;
    largest = 0;
    sums = kernels_.softmax_sums(logits.data(), count, largest, 1);
  }
  const float log_sum = std::log(sums.total);
  return {token, largest + log_sum, log_sum - sums.weighted / sums.total};
}

// The lowest logit that survives min-p, then top-k, then top-p. Tokens that tie with it survive too.
float Sampler::cutoff(std::span<const float> logits, float largest, float temperature, const Draw& draw) {
  const int count = static_cast<int>(logits.size());
  const auto logit_at = [&](float share) { return largest + temperature * std::log(share); };
  const auto weight = [&](float logit) { return std::exp((static_cast<double>(logit) - largest) / temperature); };
  const auto keep_from = [&](float floor) {
    kept_.clear();
    std::copy_if(logits.begin(), logits.end(), std::back_inserter(kept_), [&](float logit) { return logit >= floor; });
    std::sort(kept_.begin(), kept_.end(), std::greater{});
  };
  const float by_share = draw.min_p > 0 ? logit_at(draw.min_p) : kNever;
  const bool by_count = draw.top_k > 0 && draw.top_k < count;
  if (!by_count && draw.top_p >= 1) return by_share;

  double total = 0;
  if (by_count || draw.min_p > 0) {
    if (by_count) {
      kept_.resize(draw.top_k);
      std::partial_sort_copy(logits.begin(), logits.end(), kept_.begin(), kept_.end(), std::greater{});
      std::erase_if(kept_, [&](float logit) { return logit < by_share; });
    } else {
      keep_from(by_share);
    }
    if (draw.top_p >= 1) return kept_.back();
    for (const float logit : kept_) total += weight(logit);
  } else {
    keep_from(logit_at((1 - draw.top_p) / count));  // all tokens below that together weigh less than top-p discards
    total = kernels_.softmax_sums(logits.data(), count, largest, 1 / temperature).total;
  }
  double mass = 0;
  for (const float logit : kept_) {
    mass += weight(logit);
    if (mass >= draw.top_p * total) return logit;
  }
  return kept_.back();
}

void Sampler::rank(std::span<const float> logits, std::span<int32_t> tokens, float* logprobs) {
  const auto likelier = [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };
  std::iota(tokens.begin(), tokens.end(), 0);
  std::make_heap(tokens.begin(), tokens.end(), likelier);
  float worst = logits[tokens.front()];
  const int count = static_cast<int>(logits.size());
  for (int first = static_cast<int>(tokens.size()); first < count; first += kStretch) {
    const int end = std::min(first + kStretch, count);
    if (kernels_.largest(&logits[first], end - first) <= worst) continue;
    for (int token = first; token < end; ++token) {
      if (!(logits[token] > worst)) continue;
      std::pop_heap(tokens.begin(), tokens.end(), likelier);
      tokens.back() = token;
      std::push_heap(tokens.begin(), tokens.end(), likelier);
      worst = logits[tokens.front()];
    }
  }
  std::sort_heap(tokens.begin(), tokens.end(), likelier);

  const float largest = logits[tokens.front()];
  const SoftmaxSums sums = kernels_.softmax_sums(logits.data(), count, largest, 1);
  const float log_total = largest + std::log(sums.total);
  for (const int32_t token : tokens) *logprobs++ = logits[token] - log_total;
}

}  // namespace unmask
