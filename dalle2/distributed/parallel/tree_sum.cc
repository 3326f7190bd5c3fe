#include "dalle2/distributed/parallel/tree_sum.h"

#include <bit>

namespace dalle2 {

void TreeSum::Add(const at::Tensor& rows, int64_t leaves_each) {
  for (int64_t done = 0; done < rows.size(0);) {
    // The most rows that make a whole subtree here. Each of its levels takes one operation.
    auto count = static_cast<int64_t>(std::bit_floor<uint64_t>(rows.size(0) - done));
    while (leaves_ % (count * leaves_each) != 0) count /= 2;
    at::Tensor level = rows.narrow(0, done, count);
    // A view that waits for its sibling would keep all rows in memory.
    if (count == 1 && rows.size(0) > 1) level = level.clone();
    while (level.size(0) > 1) {
      const at::Tensor pairs = level.unflatten(0, {-1, 2});
      level = pairs.select(1, 0) + pairs.select(1, 1);
    }
    AddSubtree(level[0], count * leaves_each);
    done += count;
  }
}

void TreeSum::AddSubtree(at::Tensor sum, int64_t leaves) {
  for (int64_t bits = leaves_ / leaves; bits % 2 == 1; bits /= 2) {
    sum.add_(subtrees_.back());
    subtrees_.pop_back();
  }
  subtrees_.push_back(std::move(sum));
  leaves_ += leaves;
}

at::Tensor TreeSum::Take() {
  at::Tensor sum = subtrees_.back();
  for (subtrees_.pop_back(); !subtrees_.empty(); subtrees_.pop_back()) sum.add_(subtrees_.back());
  leaves_ = 0;
  return sum;
}

}  // namespace dalle2
