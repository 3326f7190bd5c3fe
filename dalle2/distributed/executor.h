// Runs a network one block at a time, forward and backward. LibTorch's C++ modules have no hooks, so this loop is where
// communication overlaps with backward and where activations are recomputed.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"
#include "dalle2/distributed/parameter_store.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class Executor {
 public:
  struct Options {
    at::Device device = at::kCPU;
    at::ScalarType precision = at::kFloat;  // Of the blocks' convolutions and matrix products.
    bool recompute = false;
  };
  // From the network's outputs to the scalar to differentiate. It runs in fp32.
  using LossFn = std::function<at::Tensor(const TensorMap&)>;

  Executor(const Network& network, ParameterStore& store, const Options& options);

  TensorMap Infer(const TensorMap& inputs, const Rng& rng) const;

  // Adds the gradient of `loss` to the store.
  void Accumulate(TensorMap values, const Rng& rng, const LossFn& loss, MicroBatch micro_batch);

 private:
  // One block's graph, cut off from its neighbours'.
  struct Pass {
    Tensors inputs;
    Tensors outputs;
  };

  Tensors RunBlock(size_t index, const Tensors& inputs, const Rng& rng) const;
  void Backward(size_t index, Pass pass, TensorMap& gradients, MicroBatch micro_batch);
  at::Tensor Cut(const std::string& name, const at::Tensor& value) const;

  const Network& network_;
  ParameterStore& store_;
  Options options_;
  std::set<std::string> computed_;  // The values that blocks write.
};

// Runs the network without gradients, on whatever weights it is bound to.
TensorMap Infer(const Network& network, const TensorMap& inputs, const Rng& rng, const Executor::Options& options);

}  // namespace dalle2
