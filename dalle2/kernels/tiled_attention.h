// Sparse attention's CPU kernel. A thread takes a tile of one head's queries from logits to output while that is in its
// cache, and reads heads where they lie.
#pragma once

#include <memory>
#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2 {

struct AttentionTiles;

// `mask` is bool [tokens, tokens], and causal up to `prefix`. The queries of each of `groups` see all of the prefix,
// and otherwise only some of that group's `keys`.
std::shared_ptr<const AttentionTiles> PlanAttentionTiles(const at::Tensor& mask, int64_t prefix,
                                                         const std::vector<std::vector<int64_t>>& groups,
                                                         const std::vector<std::vector<int64_t>>& keys);

// All are [batch, heads, tokens, head_dim], and RoutinesFor has routines for them.
at::Tensor AttendByTiles(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const std::shared_ptr<const AttentionTiles>& tiles);

}  // namespace dalle2
