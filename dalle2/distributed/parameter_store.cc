#include "dalle2/distributed/parameter_store.h"

namespace dalle2 {
namespace {

constexpr int64_t kParameterAlignment = 64;  // Elements: 256 bytes, as cuDNN and cuBLAS like.

int64_t RoundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

}  // namespace

ParameterStore::ParameterStore(const Network& network, Communicator& group, at::Device device, int64_t bucket_bytes)
    : group_(group), blocks_(network.blocks().size()) {
  // Counted from the first block, whose message leaves last and is the only one that backward cannot hide.
  int64_t bytes = 0;
  for (size_t begin = 0, end = 1; end <= blocks_.size(); ++end) {
    for (const NamedParameter& named : network.blocks()[end - 1].parameters) bytes += 4 * named.parameter->size();
    if (bytes < (begin == 0 ? bucket_bytes / 16 : bucket_bytes) && end < blocks_.size()) continue;
    AddBucket(network, begin, end, device);
    begin = end;
    bytes = 0;
  }
  Bind(weights());
}

// A bucket is two slices in one buffer: the parameters that decay, and then the others.
void ParameterStore::AddBucket(const Network& network, size_t begin, size_t end, at::Device device) {
  std::vector<int64_t> lengths = {0, 0};
  for (size_t block = begin; block < end; ++block) {
    for (const NamedParameter& named : network.blocks()[block].parameters) {
      const size_t half = named.parameter->shape.size() >= 2 ? 0 : 1;
      blocks_[block].places.push_back({named, slices_.size() + half, lengths[half]});
      lengths[half] += RoundUp(named.parameter->size(), kParameterAlignment);
    }
  }
  for (int64_t& length : lengths) length = RoundUp(std::max<int64_t>(length, 1), kSliceMultiple);
  const Tensors weights = at::zeros({lengths[0] + lengths[1]}, device).split_with_sizes(lengths);
  blocks_[begin].completes = at::zeros({lengths[0] + lengths[1]}, device);
  const Tensors gradients = blocks_[begin].completes.split_with_sizes(lengths);
  slices_.push_back({weights[0], gradients[0], true});
  slices_.push_back({weights[1], gradients[1], false});
  for (size_t block = begin; block < end; ++block) {
    for (const Place& place : blocks_[block].places) {
      blocks_[block].gradients.push_back(View(place, slices_[place.slice].gradients));
    }
  }
}

at::Tensor ParameterStore::View(const Place& place, const at::Tensor& buffer) {
  return buffer.narrow(0, place.offset, place.named.parameter->size()).view(place.named.parameter->shape);
}

void ParameterStore::Initialize(uint64_t seed) {
  for (const BlockState& block : blocks_) {
    for (const Place& place : block.places) {
      View(place, slices_[place.slice].weights).copy_(InitialValue(place.named, seed));
    }
  }
}

Tensors ParameterStore::weights() const {
  Tensors buffers;
  for (const Slice& slice : slices_) buffers.push_back(slice.weights);
  return buffers;
}

TensorMap ParameterStore::Views(const Tensors& buffers) const {
  TensorMap views;
  for (const BlockState& block : blocks_) {
    for (const Place& place : block.places) views[place.named.name] = View(place, buffers[place.slice]);
  }
  return views;
}

void ParameterStore::Bind(const Tensors& buffers) {
  for (const BlockState& block : blocks_) {
    for (const Place& place : block.places) {
      place.named.parameter->value = View(place, buffers[place.slice]).detach().requires_grad_();
    }
  }
}

void ParameterStore::AddGradients(size_t block, const Tensors& gradients, MicroBatch micro_batch) {
  const BlockState& state = blocks_[block];
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) {
      if (micro_batch.first) state.gradients[i].zero_();
    } else if (micro_batch.first) {
      state.gradients[i].copy_(gradients[i]);
    } else {
      state.gradients[i].add_(gradients[i]);
    }
  }
  if (micro_batch.last && state.completes.defined()) reductions_.push_back(group_.AllReduce(state.completes));
}

void ParameterStore::WaitForGradients() {
  for (const Communicator::Wait& wait : std::exchange(reductions_, {})) wait();
}

}  // namespace dalle2
