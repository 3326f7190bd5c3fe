// Which parameters of a network are not trained, and which blocks backward can therefore leave out. It follows from the
// list of blocks alone, so all pipeline stages agree on it, and it is the same with and without recomputation.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "dalle2/nn/network.h"

namespace dalle2 {

class Freezing {
 public:
  // Nothing is frozen.
  Freezing() = default;
  // Freezes the parameters that `patterns` select: see patterns.h.
  Freezing(const Network& network, const std::vector<std::string>& patterns);

  bool IsFrozen(const std::string& parameter) const { return parameters_.contains(parameter); }
  // The number of elements of the frozen parameters.
  int64_t count() const { return count_; }

  // False if the block has no trained parameter, and reads no value that depends on one.
  bool RunsBackward(size_t block) const { return !constant_blocks_.contains(block); }
  // Whether such a block writes this value, which then needs no gradient.
  bool IsConstant(const std::string& value) const { return constant_values_.contains(value); }

 private:
  std::set<std::string> parameters_;
  int64_t count_ = 0;
  std::set<size_t> constant_blocks_;
  std::set<std::string> constant_values_;
};

}  // namespace dalle2
