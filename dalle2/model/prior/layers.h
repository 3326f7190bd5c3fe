// The layers of the prior's causal transformer.
//
// Tokens come in two parts: a prefix [1, tokens, dim] that is the same in all samples, and each sample's own. Attention
// is causal, so the prefix never depends on the sample and is computed once. It may be empty.
#pragma once

#include "dalle2/base/constant.h"
#include "dalle2/base/rng.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/attention.h"

namespace dalle2 {

struct Tokens {
  at::Tensor prefix;
  at::Tensor own;
};

// What is added to attention's logits.
struct LogitBias {
  at::Tensor by_distance;  // [heads, tokens, 1 + tokens]
  at::Tensor mask;         // [batch, 1, 1, 1 + tokens]: -inf on a sample's hidden keys. Undefined if there are none.
};

// Whether the self-condition is the last token, in place of a learned query.
inline bool QueriesBySelfCond(const PriorNetworkConfig& config) {
  return config.self_cond() && config.self_cond_token() != PriorNetworkConfig::before_query;
}

// [heads, tokens, 1 + tokens]: a learned bias by distance (Raffel et al., 2020), and -inf on later keys. Key 0 is the
// null.
class CausalBias : public Module {
 public:
  CausalBias(int64_t heads, double scale)
      : table_(AddParameter("relative_attention_bias.weight", {32, heads}, Init::Normal())), scale_(scale) {}
  at::Tensor Forward(int64_t tokens) const;

 private:
  const at::Tensor* table_;
  double scale_;
};

// Attention with one key and value head.
class CausalAttention : public NullKeyAttention {
 public:
  explicit CausalAttention(const PriorNetworkConfig& config);
  // It adds its result to `x`. With `last_only` it gives the last token alone, and leaves the prefix as it is.
  Tokens Forward(const Tokens& x, const LogitBias& bias, bool last_only, const Rng& rng) const;

 private:
  at::Tensor Unit(const at::Tensor& x) const { return options_.cosine ? L2Normalize(x) : x; }
  at::Tensor Rotate(const at::Tensor& x, int64_t first) const;
  at::Tensor Attend(const at::Tensor& x, const at::Tensor& normed, int64_t first, const at::Tensor& keys,
                    const at::Tensor& values, const LogitBias& bias, const Rng& rng) const;

  bool rotary_;
  bool wide_bias_;  // It is too large for 16 bits to leave room for the logits.
  double dropout_;
  Constant cos_;  // [tokens, pairs], for the longest sequence.
  Constant sin_;
};

// SwiGLU (Shazeer, 2020).
class GatedFeedForward : public Module {
 public:
  explicit GatedFeedForward(const PriorNetworkConfig& config);
  at::Tensor Forward(const at::Tensor& x, const Rng& rng) const;

 private:
  double dropout_;
  const GainNorm* norm_;
  const Linear* in_;
  const GainNorm* gate_norm_;
  const Linear* out_;
};

class PriorLayer : public Module {
 public:
  explicit PriorLayer(const PriorNetworkConfig& config)
      : attention_(Add<CausalAttention>("0", config)), feed_forward_(Add<GatedFeedForward>("1", config)) {}
  Tokens Forward(const Tokens& x, const LogitBias& bias, bool last_only, const Rng& rng) const;

 private:
  const CausalAttention* attention_;
  const GatedFeedForward* feed_forward_;
};

}  // namespace dalle2
