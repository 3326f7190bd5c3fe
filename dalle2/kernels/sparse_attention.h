// Causal attention in which all tokens see a prefix, and otherwise only some of those before them. The rest are taken
// in groups, each with the keys that any of its queries sees, so the work is dense products of gathered blocks.
//
// On a GPU, gathering the blocks moves more memory than a short sequence's dense attention is worth. So that runs as
// LibTorch's fused attention with a mask, as long as it has at most four times the arithmetic.
#pragma once

#include <functional>
#include <vector>

#include "dalle2/base/constant.h"
#include "dalle2/base/torch.h"
#include "dalle2/kernels/index_sum.h"
#include "dalle2/kernels/tiled_attention.h"

namespace dalle2 {

class SparseAttention {
 public:
  using Groups = std::vector<std::vector<int64_t>>;
  // Asked only of tokens after the prefix, with key < query. A token always sees itself.
  using Sees = std::function<bool(int64_t query, int64_t key)>;

  // `groups` hold each token from `prefix` to `tokens` once, and there is at least one.
  SparseAttention(int64_t tokens, int64_t prefix, const Groups& groups, const Sees& sees);

  // All are [batch, heads, tokens, head_dim].
  at::Tensor Attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;

  // bool [tokens, tokens]: what each query sees.
  const at::Tensor& Mask(at::Device device) const { return mask_.On(device); }

 private:
  at::Tensor AttendFused(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;

  int64_t prefix_;
  bool is_short_;
  mutable at::Tensor fused_bias_;  // The mask as 0 or minus infinity, in the type and on the device of its last use.
  Constant mask_;
  std::shared_ptr<const AttentionTiles> tiles_;
  // For the plain form, whose groups are filled up to one size.
  Constant queries_;                      // [groups * group_queries]
  Constant keys_;                         // [groups * group_keys]
  Constant bias_;                         // [groups, group_queries, group_keys]: 0 or minus infinity.
  Constant places_;                       // Of each token after the prefix, in `queries_`.
  Constant fillers_;                      // The other places there.
  c10::intrusive_ptr<IndexSum> key_sum_;  // From the gradients of `keys_` to those of the tokens after the prefix.
};

}  // namespace dalle2
