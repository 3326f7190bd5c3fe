// Takes training steps in the plainest way: the whole batch in one pass of autograd, and AdamW as its paper has it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "dalle2/testing/process.h"
#include "dalle2/training/task.h"

namespace dalle2 {

class PlainTrainer {
 public:
  static constexpr int kSteps = 2;
  // What TinyConfig needs for the steps that this class takes.
  static Arguments Overrides();

  // How one parameter is trained.
  struct Rule {
    bool frozen = false;
    double lr = 0.002;
    double weight_decay = 0.1;
  };
  using Rules = std::map<std::string, Rule>;

  // A parameter that `rules` lacks has the default rule.
  explicit PlainTrainer(const Config& config, Rules rules = {});

  TensorMap InitialState() const;

  // Checks that this step of the run leads from the state `before` to the state `after`.
  void CheckStep(const Path& run, int step, const TensorMap& before, const TensorMap& after) const;

 private:
  Rule RuleOf(const std::string& name) const { return rules_.contains(name) ? rules_.at(name) : Rule(); }
  // Returns the loss, and leaves the gradients in the parameters, the frozen ones too.
  double Backward(int step, const TensorMap& state) const;

  Task task_;
  Rules rules_;
  std::vector<TensorMap> batches_;
};

}  // namespace dalle2
