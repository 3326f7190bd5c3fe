// A network is an ordered list of blocks that pass named values on. The block is the unit of communication and
// recomputation, so a model never learns how it is run.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

struct Block {
  // Takes the values of `reads` and returns those of `writes`. It must be pure, for it may run twice.
  using Function = std::function<Tensors(const Tensors& in, const Rng& rng)>;

  std::string name;
  std::vector<std::string> reads;
  std::vector<std::string> writes;  // No two blocks write the same name. A skip connection is a name read later.
  Function forward;
  std::vector<NamedParameter> parameters;
  std::shared_ptr<Module> module;  // Keeps the parameters alive.
};

class Network {
 public:
  void Add(Block block);

  const std::vector<Block>& blocks() const { return blocks_; }
  std::vector<NamedParameter> Parameters() const;
  int64_t ParameterCount() const;

  // Nothing if it is an output.
  std::optional<size_t> LastReader(const std::string& name) const;

  // Moves the inputs of block `index` out of `values`. Those that a later block reads stay there as well.
  Tensors TakeInputs(size_t index, TensorMap& values) const;

  // Runs the blocks in order, under plain autograd if that is on. Returns the values that no block reads.
  TensorMap Run(TensorMap values, const Rng& rng) const;

 private:
  std::vector<Block> blocks_;
  std::map<std::string, size_t> last_reader_;
};

// Runs a network without gradients: inputs to outputs.
using InferFn = std::function<TensorMap(const TensorMap&)>;

// All that the trainer knows of what a network is trained to do.
class Objective {
 public:
  virtual ~Objective() = default;

  struct Example {
    TensorMap inputs;             // For the network.
    TensorMap targets;            // For Loss.
    at::Tensor noise_level = {};  // [batch], from 0 to 1, if the examples are noised.
  };

  // Makes a training example of each sample. `step` is the same on all ranks and for all micro-batches.
  virtual Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const = 0;

  // [batch], fp32.
  virtual at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const = 0;

  // Whether a sample's loss depends on the other samples of the global batch. Loss then also finds each output of that
  // whole batch as "all/NAME", and the place of each of its own samples there as "all/index". It gets no targets.
  virtual bool couples_samples() const { return false; }
};

}  // namespace dalle2
