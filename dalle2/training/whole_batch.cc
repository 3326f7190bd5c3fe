#include "dalle2/training/whole_batch.h"

namespace dalle2 {
namespace {

TensorMap OwnRows(const BatchShare& share, const TensorMap& all) {
  std::vector<TensorMap> parts;
  parts.reserve(share.ranges.size());
  for (const SampleRange& range : share.ranges)
    parts.push_back(SliceBatch(all, range.first_slot, range.first_slot + range.samples));
  return JoinBatches(parts);
}

// The losses of one range of the batch `all`. The ranges of the group's ranks make up the whole.
CoupledLoss LossOfRange(Communicator& group, const Objective& objective, const TensorMap& all,
                        const SampleRange& range) {
  TensorMap values;
  Tensors leaves;
  for (const auto& [name, rows] : all) {
    leaves.push_back(values["all/" + name] = rows.detach().requires_grad_());
    values[name] = leaves.back().narrow(0, range.first_slot, range.samples);
  }
  values["all/index"] =
      at::arange(range.first_slot, range.first_slot + range.samples, leaves[0].options().dtype(at::kLong));
  const at::Tensor losses = objective.Loss(values, {});
  CoupledLoss result = {.losses = losses.detach()};
  if (!at::GradMode::is_enabled()) return result;
  const Tensors gradients = torch::autograd::grad({losses.sum()}, leaves);
  for (auto gradient = gradients.begin(); const auto& [name, rows] : all) {
    const at::Tensor sum = (gradient++)->contiguous();
    group.AllReduce(sum)();
    result.gradients[name] = sum.narrow(0, range.first_slot, range.samples);
  }
  return result;
}

}  // namespace

TensorMap JoinMicroBatches(const BatchShare& share, const std::vector<TensorMap>& results) {
  std::map<int64_t, TensorMap> by_row;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!share.micro_batches[i].is_filler) by_row[share.micro_batches[i].first_row] = results[i];
  }
  std::vector<TensorMap> parts;
  parts.reserve(by_row.size());
  for (const auto& [row, result] : by_row) parts.push_back(result);
  return JoinBatches(parts);
}

void PutInSlots(const BatchShare& share, const at::Tensor& own, const at::Tensor& all) {
  for (const SampleRange& range : share.ranges)
    all.narrow(0, range.first_slot, range.samples).copy_(own.narrow(0, range.first_row, range.samples));
}

TensorMap GatherBatch(Communicator& group, const BatchShare& share, const TensorMap& own) {
  TensorMap all;
  for (const auto& [name, rows] : own) {
    std::vector<int64_t> shape = rows.sizes().vec();
    shape[0] = share.global_batch;
    const at::Tensor joined = all[name] = at::zeros(shape, rows.options().dtype(at::kFloat));
    PutInSlots(share, rows.detach(), joined);
    group.AllReduce(joined)();
  }
  return all;
}

TensorMap GatherBatch(Communicator& group, const TensorMap& own) {
  if (own.empty()) return {};
  const int64_t rows = own.begin()->second.size(0);
  return GatherBatch(group, ShareInRanges({rows * group.size(), rows, group.size()}, group.rank()), own);
}

CoupledLoss LossOverWholeBatch(Communicator& group, const BatchShare& share, const Objective& objective,
                               const TensorMap& own) {
  const TensorMap all = GatherBatch(group, share, own);
  if (share.rounds.empty()) return LossOfRange(group, objective, all, share.ranges.front());
  const CoupledLoss whole = LossOfRange(*GroupOfOne(), objective, all, {.samples = share.global_batch});
  return {OwnRows(share, {{"loss", whole.losses}}).at("loss"), OwnRows(share, whole.gradients)};
}

}  // namespace dalle2
