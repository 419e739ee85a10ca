// Turns a row of logits into a few numbers, so that logits never leave the backend.
#pragma once

#include <span>
#include <vector>

#include "machine.h"

namespace unmask {

struct Draw {
  float temperature;  // zero picks the likeliest token
  int top_k;          // zero keeps all
  float top_p;
  float min_p;
  bool shaped;   // the logits are left as those of the tempered, filtered distribution
  uint64_t key;  // with a token's id, this alone decides the token's noise
};

// Probabilities are the model's own, unless the draw is shaped.
struct Pick {
  int token;        // -1 if the logits hold a NaN or nothing finite
  float log_total;  // a token's log-probability is its logit minus this
  float entropy;
};

// Standard Gumbel noise. The largest logit plus noise is an exact sample from the softmax.
double gumbel(uint64_t key, int token);

// Gives no probability to the tokens whose byte in `allowed` is zero.
void restrict_to(std::span<float> logits, const uint8_t* allowed);

class Sampler {
 public:
  explicit Sampler(const Kernels& kernels) : kernels_(kernels) {}

  Pick pick(std::span<float> logits, const Draw& draw);

  // Fills `tokens` with the likeliest ones, best first; ties go to the lower id.
  void rank(std::span<const float> logits, std::span<int32_t> tokens, float* logprobs);

 private:
  float cutoff(std::span<const float> logits, float largest, float temperature, const Draw& draw);

  const Kernels& kernels_;
  std::vector<float> kept_;
};

}  // namespace unmask
