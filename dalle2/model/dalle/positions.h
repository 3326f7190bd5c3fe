// All that depends on where a token stands. The sequence is a start token, the text, and the image's tokens row by
// row but for the last, which nothing has to follow.
#pragma once

#include <map>

#include "dalle2/base/constant.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/kernels/sparse_attention.h"

namespace dalle2 {

class Positions {
 public:
  explicit Positions(const DalleConfig& config);

  int64_t text() const { return text_; }  // With the start token.
  int64_t length() const { return text_ + side_ * side_ - 1; }

  // Null for full attention.
  const SparseAttention* Pattern(DalleConfig::Attention type) const;

  // `x` is [..., tokens, head_dim], from position `first` on.
  at::Tensor Rotated(const at::Tensor& x, int64_t first) const;

  // `x` with its first quarter from the token above and its second from the one to the left. In the text both come from
  // the one before. `earlier` holds the first half of all tokens up to the last of `x`.
  at::Tensor Shifted(const at::Tensor& x, const at::Tensor& earlier) const;

 private:
  int64_t text_;
  int64_t side_;
  std::map<DalleConfig::Attention, SparseAttention> patterns_;
  Constant cos_;
  Constant sin_;
  Constant neighbours_;     // [2, length]
  Constant has_neighbour_;  // [2, length, 1]
};

// [length + 1, pairs]: a third each for the place in the text, the row and the column.
at::Tensor RotaryAngles(const DalleConfig& config);

}  // namespace dalle2
