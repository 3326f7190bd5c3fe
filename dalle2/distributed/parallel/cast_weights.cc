#include "dalle2/distributed/parallel/cast_weights.h"

#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/gpu/updates.h"

namespace dalle2 {
namespace {

bool IsCast(const BucketPlan::Place& place) { return place.named.parameter->only_in_products; }

// A view of flat memory, channels-last if it is a convolution's weight.
at::Tensor AsOperand(const at::Tensor& flat, const std::vector<int64_t>& shape) {
  if (shape.size() != 4 || shape[2] * shape[3] == 1) return flat.view(shape);
  return flat.view({shape[0], shape[2], shape[3], shape[1]}).permute({0, 3, 1, 2});
}

}  // namespace

bool CastWeights::Suits(const BucketPlan& plan, at::Device device, at::ScalarType precision) {
  return precision != at::kFloat && gpu::Uses(gpu::kCopy, device) && std::ranges::any_of(plan.places, IsCast);
}

CastWeights::CastWeights(const BucketPlan& plan, const at::Tensor& whole, at::Device device, at::ScalarType precision)
    : cast_(at::zeros({plan.length}, at::TensorOptions(device).dtype(precision))) {
  int64_t exact_length = 0;
  for (const BucketPlan::Place& place : plan.places) {
    if (!IsCast(place) && !whole.defined()) exact_length += AlignedSize(*place.named.parameter);
  }
  exact_ = at::zeros({exact_length}, device);
  for (int64_t taken = 0; const BucketPlan::Place& place : plan.places) {
    const Parameter& parameter = *place.named.parameter;
    if (IsCast(place)) {
      values_.push_back(AsOperand(cast_.narrow(0, place.offset, parameter.size()), parameter.shape));
      cast_copies_.push_back({place.offset, values_.back()});
    } else if (whole.defined()) {
      values_.push_back(whole.narrow(0, place.offset, parameter.size()).view(parameter.shape));
    } else {
      values_.push_back(exact_.narrow(0, taken, parameter.size()).view(parameter.shape));
      exact_copies_.push_back({place.offset, values_.back()});
      taken += AlignedSize(parameter);
    }
  }
}

void CastWeights::CopyFrom(const at::Tensor& bucket, const std::vector<Copy>& copies) {
  Tensors to;
  Tensors from;
  for (const auto& [offset, value] : copies) {
    to.push_back(value);
    from.push_back(bucket.narrow(0, offset, value.numel()).view(value.sizes()));
  }
  gpu::CopyEach(to, from);
}

// `shard` begins at element `first` of the bucket.
void CastWeights::TakeOwnExactParts(const at::Tensor& shard, int64_t first) const {
  Tensors to;
  Tensors from;
  for (const auto& [offset, value] : exact_copies_) {
    const int64_t begin = std::max(offset, first);
    const int64_t end = std::min(offset + value.numel(), first + shard.numel());
    if (begin >= end) continue;
    to.push_back(value.view(-1).slice(0, begin - offset, end - offset));
    from.push_back(shard.slice(0, begin - first, end - first));
  }
  exact_.zero_();
  gpu::CopyEach(to, from);
}

Communicator::Wait CastWeights::Fill(const at::Tensor& shard, Communicator& shards) const {
  if (shards.size() == 1) {
    CopyFrom(shard, cast_copies_);
    CopyFrom(shard, exact_copies_);
    return nullptr;
  }
  Communicator::Wait exact = [] {};
  if (!exact_copies_.empty()) {
    TakeOwnExactParts(shard, shards.rank() * shard.numel());
    exact = shards.AllReduce(exact_);
  }
  // A shard may end in the middle of a filter, so filters become channels-last only after they have been gathered.
  const bool permutes = std::ranges::any_of(cast_copies_, [](const Copy& copy) { return !copy.value.is_contiguous(); });
  const at::Tensor gathered = permutes ? at::empty_like(cast_) : cast_;
  const at::Tensor own = gathered.view({shards.size(), -1})[shards.rank()];
  own.copy_(shard);
  return [this, exact, gather = shards.GatherParts(gathered, own), gathered, permutes] {
    exact();
    gather();
    if (permutes) CopyFrom(gathered, cast_copies_);
  };
}

}  // namespace dalle2
