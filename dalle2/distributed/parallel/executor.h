// Runs a network one block at a time, forward and backward. LibTorch's C++ modules have no hooks, so this loop is where
// weights are gathered, where gradients start to travel, where activations are recomputed, and where a pipeline is cut.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dalle2/base/rng.h"
#include "dalle2/distributed/parallel/parameter_store.h"
#include "dalle2/distributed/parallel/pipeline.h"
#include "dalle2/nn/freezing.h"

namespace dalle2 {

class Executor {
 public:
  struct Options {
    at::Device device = at::kCPU;
    at::ScalarType precision = at::kFloat;  // Of the blocks' convolutions and matrix products.
    bool recompute = false;
  };
  // A micro-batch. Every stage of a pipeline has all of the inputs.
  struct Work {
    TensorMap inputs;
    Rng rng;
    // From the network's outputs to the scalar to differentiate. It runs in fp32, on the last stage.
    std::function<at::Tensor(const TensorMap&)> loss;
    bool is_filler = false;  // It only keeps this rank in step with the others, and its gradients are thrown away.
  };

  // For rehearsing faults. Either may be null.
  struct Hooks {
    std::function<void(const std::function<void()>& pass)> run_pass;  // A block's forward or backward pass.
    std::function<void(Tensors& gradients)> edit_gradients;           // Those of a block's trained parameters.
  };

  // `blocks` are those of this rank's stage. `freezing` is the one that the store's buckets were planned with.
  Executor(const Network& network, BlockRange blocks, Communicator& pipeline, ParameterStore& store,
           const Options& options, Freezing freezing = {});

  // All stages call it, and all get the outputs.
  TensorMap Infer(TensorMap values, const Rng& rng) const;

  // Puts the gradient of the sum of `count` micro-batches' losses into the store. `make_work` is asked for each in
  // turn, just before its forward pass, so only those that are in flight take memory. In a pipeline it must not call
  // Infer.
  void Accumulate(int count, const std::function<Work(int index)>& make_work);

  // Takes one micro-batch forward and backward, and shows each block's gradients to `inspect`. The store does not get
  // them, so nothing is reduced. All ranks call it.
  void Probe(Work work, const std::function<void(const Tensors& gradients)>& inspect);

  void set_hooks(Hooks hooks) { hooks_ = std::move(hooks); }

 private:
  using GradientSink = std::function<void(size_t block, const Tensors& gradients, MicroBatch micro_batch)>;

  // One block's graph, cut off from its neighbours'. It is empty for a block that backward leaves out.
  struct Pass {
    Tensors inputs;
    Tensors outputs;
  };
  struct MicroBatchState {
    std::optional<Work> work;
    TensorMap values;
    TensorMap gradients;
    std::vector<Pass> passes;
  };

  void RunSchedule(int count, const std::function<Work(int index)>& make_work, const GradientSink& sink);
  Tensors RunPass(const std::function<Tensors()>& pass) const;
  Tensors RunBlock(size_t index, const Tensors& inputs, const Rng& rng) const;
  void Forward(Work made, MicroBatchState& state) const;
  void Backward(MicroBatchState& state, MicroBatch micro_batch, const GradientSink& sink);
  Tensors BackwardBlock(size_t index, Pass pass, TensorMap& gradients) const;
  at::Tensor DetachAsLeaf(const std::string& name, const at::Tensor& value) const;
  void Exchange(int offset, const std::vector<std::string>& names, TensorMap* send, TensorMap* receive) const;

  const Network& network_;
  BlockRange blocks_;
  Communicator& pipeline_;
  ParameterStore& store_;
  Options options_;
  Freezing freezing_;
  Hooks hooks_;
  std::set<std::string> block_output_names_;
  std::vector<std::string> incoming_;
  std::vector<std::string> outgoing_;
  std::vector<std::string> outputs_;
};

// Runs the network without gradients, on whatever weights it is bound to.
TensorMap Infer(const Network& network, const TensorMap& inputs, const Rng& rng, const Executor::Options& options);

}  // namespace dalle2
