// Holds a network's weights and gradients in a few flat fp32 buffers, and sums the gradients over the ranks while
// backward is still running. Each rank has all of both: this is data parallelism.
#pragma once

#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/distributed/communicator.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

struct MicroBatch {
  bool first;  // Of this step.
  bool last;
};

class ParameterStore {
 public:
  // What the optimizer sees. Its length is a multiple of kSliceMultiple, and the padding stays zero.
  struct Slice {
    at::Tensor weights;
    at::Tensor gradients;
    bool decays;  // Its parameters have two dimensions or more.
  };
  static constexpr int64_t kSliceMultiple = 1024;

  // Binds the network's parameters, which are zero until Initialize. Neighbouring blocks share a buffer and a message
  // until it has `bucket_bytes`.
  ParameterStore(const Network& network, Communicator& group, at::Device device, int64_t bucket_bytes);

  void Initialize(uint64_t seed);

  const std::vector<Slice>& slices() const { return slices_; }
  Tensors weights() const;

  // `buffers` is laid out as weights(): an optimizer's moments, say. Returns each parameter's part, by name.
  TensorMap Views(const Tensors& buffers) const;
  // Makes the network read its weights from `buffers`. Nothing is copied.
  void Bind(const Tensors& buffers);

  // Takes a gradient for each of the block's parameters, where undefined means zero. Blocks come last to first.
  void AddGradients(size_t block, const Tensors& gradients, MicroBatch micro_batch);
  // After the last micro-batch, waits until the gradients are the sums over all ranks.
  void WaitForGradients();

 private:
  struct Place {
    NamedParameter named;
    size_t slice;
    int64_t offset;
  };
  struct BlockState {
    std::vector<Place> places;
    Tensors gradients;
    at::Tensor completes;  // The gradient buffer of the bucket, if this is its first block and so the last to finish.
  };

  void AddBucket(const Network& network, size_t begin, size_t end, at::Device device);
  static at::Tensor View(const Place& place, const at::Tensor& buffer);

  Communicator& group_;
  std::vector<BlockState> blocks_;
  std::vector<Slice> slices_;
  std::vector<Communicator::Wait> reductions_;
};

}  // namespace dalle2
