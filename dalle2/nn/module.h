// A tree of named parameters. Unlike torch::nn::Module it owns no memory: building one only declares shapes and
// initialisers, and whoever stores the weights binds `value` afterwards. So a model of any size can be counted without
// being allocated, and its weights can be views of flat buffers.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2 {

struct Init {
  enum class Kind { kConstant, kUniform, kNormal };

  static Init Constant(double value) { return {Kind::kConstant, value}; }
  static Init Uniform(double bound) { return {Kind::kUniform, bound}; }  // In [-bound, bound).
  static Init Normal(double deviation = 1) { return {Kind::kNormal, deviation}; }

  Kind kind;
  double scale;
  int64_t equal_rows = 1;  // Each run of this many rows starts out the same.
};

struct Parameter {
  std::vector<int64_t> shape;
  Init init;
  at::Tensor value;
  // Whether it goes only into matrix products and convolutions, where autocast would cast it. In mixed precision its
  // value may then be in 16 bits, and channels-last.
  bool only_in_products = false;

  int64_t size() const { return c10::multiply_integers(shape); }
};

struct NamedParameter {
  std::string name;
  Parameter* parameter;
};

// On the host. It depends on the seed and the name alone, so ranks need no broadcast.
at::Tensor InitialValue(const NamedParameter& named, uint64_t seed);

class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  // Its own parameters and then its children's, each as "prefix.child.name".
  std::vector<NamedParameter> Parameters(const std::string& prefix = "");

 protected:
  // The results of these live as long as this module.
  const at::Tensor* AddParameter(std::string name, std::vector<int64_t> shape, Init init);
  // One that is only_in_products.
  const at::Tensor* AddProductParameter(std::string name, std::vector<int64_t> shape, Init init);

  template <typename Child, typename... Arguments>
  const Child* Add(std::string name, Arguments&&... arguments) {
    children_.emplace_back(std::move(name), std::make_unique<Child>(std::forward<Arguments>(arguments)...));
    return static_cast<const Child*>(children_.back().second.get());
  }

 private:
  std::vector<std::pair<std::string, std::unique_ptr<Parameter>>> parameters_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
};

}  // namespace dalle2
