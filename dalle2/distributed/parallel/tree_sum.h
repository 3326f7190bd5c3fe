// Adds tensors as the leaves of one fixed binary tree: the first to the second, the third to the fourth, then those two
// sums, and so on. A last subtree that is not full is summed from its end. The bits of the result do not depend on
// which subtrees were summed elsewhere.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

class TreeSum {
 public:
  // Each row is the sum of the next `leaves_each` leaves. That is a power of two, and divides the number of leaves so
  // far. The very last row may stand for fewer. The rows may be written to.
  void Add(const at::Tensor& rows, int64_t leaves_each);

  bool empty() const { return subtrees_.empty(); }
  // The sum of all leaves. The tree is then empty again.
  at::Tensor Take();

 private:
  void AddSubtree(at::Tensor sum, int64_t leaves);

  Tensors subtrees_;  // Sums that wait for their siblings: one for each bit of `leaves_`, from the highest.
  int64_t leaves_ = 0;
};

}  // namespace dalle2
