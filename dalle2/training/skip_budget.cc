#include "dalle2/training/skip_budget.h"

namespace dalle2 {

bool SkipBudget::MayBeSpent(const SkipCount& next) const {
  const auto excess = [this](const SkipCount& count) {
    return static_cast<double>(count.skipped) - most_share_ * static_cast<double>(count.read);
  };
  constexpr double kRounding = 1e-3;
  const bool any_skipped = total_.skipped + own_.skipped + next.skipped > 0;
  return any_skipped && excess(total_) / group_.size() + excess(own_) + excess(next) > -kRounding;
}

SkipCount SkipBudget::Total(const SkipCount& next) {
  const at::Tensor counts = at::tensor({own_.read, own_.skipped, next.read, next.skipped}, at::kLong);
  group_.AllReduce(counts)();
  const int64_t* sums = counts.data_ptr<int64_t>();
  total_.Add({sums[0], sums[1]});
  own_ = {};
  return {total_.read + sums[2], total_.skipped + sums[3]};
}

}  // namespace dalle2
