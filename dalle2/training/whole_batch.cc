#include "dalle2/training/whole_batch.h"

namespace dalle2 {

TensorMap GatherBatch(Communicator& group, const TensorMap& own) {
  TensorMap all;
  for (const auto& [name, rows] : own) {
    std::vector<int64_t> shape = rows.sizes().vec();
    shape[0] *= group.size();
    const at::Tensor joined = all[name] = at::zeros(shape, rows.options().dtype(at::kFloat));
    joined.narrow(0, group.rank() * rows.size(0), rows.size(0)).copy_(rows.detach());
    group.AllReduce(joined)();
  }
  return all;
}

CoupledLoss LossOverWholeBatch(Communicator& group, const Objective& objective, const TensorMap& own, bool bitwise) {
  const int64_t share = own.begin()->second.size(0);
  const int64_t first = group.rank() * share;
  if (bitwise) {
    const CoupledLoss all = LossOverWholeBatch(*GroupOfOne(), objective, GatherBatch(group, own));
    return {all.losses.narrow(0, first, share), SliceBatch(all.gradients, first, first + share)};
  }
  TensorMap values;
  Tensors leaves;
  for (const auto& [name, all] : GatherBatch(group, own)) {
    leaves.push_back(values["all/" + name] = all.detach().requires_grad_());
    values[name] = leaves.back().narrow(0, first, share);
  }
  values["all/index"] = at::arange(first, first + share, leaves[0].options().dtype(at::kLong));
  const at::Tensor losses = objective.Loss(values, {});
  CoupledLoss result = {.losses = losses.detach()};
  if (!at::GradMode::is_enabled()) return result;
  const Tensors gradients = torch::autograd::grad({losses.sum()}, leaves);
  for (auto gradient = gradients.begin(); const auto& [name, rows] : own) {
    const at::Tensor sum = (gradient++)->contiguous();
    group.AllReduce(sum)();
    result.gradients[name] = sum.narrow(0, first, share);
  }
  return result;
}

}  // namespace dalle2
