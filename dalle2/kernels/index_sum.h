// index_add for an index that is known ahead, as gathers and sums. On a GPU, ATen's uses atomics, and its deterministic
// form sorts the index at every call.
#pragma once

#include <vector>

#include "dalle2/base/constant.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

class IndexSum : public torch::CustomClassHolder {
 public:
  // Row r of the result is the sum of the rows `sources[r]` of the input, which has `input_rows`. No list is empty.
  IndexSum(const std::vector<std::vector<int64_t>>& sources, int64_t input_rows);

  // From [batch, input_rows, dim] to [batch, rows, dim].
  at::Tensor Apply(const at::Tensor& x) const;

 private:
  // The result's rows are grouped by their number of sources, rounded up to a power of two. Each group is one sum.
  struct Group {
    int64_t rows;
    int64_t sources;
  };

  std::vector<Group> groups_;
  Constant gather_;  // The sources, group by group. `input_rows` stands for a row of zeros.
  Constant places_;  // Of each row of the result, among the groups' sums.
};

}  // namespace dalle2
