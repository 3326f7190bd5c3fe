// One launch of a kernel: it turns tensors into operands, and keeps them alive until the kernel is queued.
#pragma once

#include <optional>

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/device/kernels.h"
#include "dalle2/kernels/gpu/selection.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2::gpu {

// An undefined tensor gives an absent operand.
class Call {
 public:
  explicit Call(at::Device device) : device_(device) {}

  // Its elements in the order of their memory, which has no gaps.
  Array Dense(const at::Tensor& tensor);
  // An input in row-major order. It is copied if it lies otherwise.
  Array Contiguous(const at::Tensor& input) { return Dense(input.defined() ? input.contiguous() : input); }
  // An input with any strides. It is copied unless HasRowMap.
  Rows Strided(const at::Tensor& input);
  float* Floats(const at::Tensor& tensor);

  // For the profile, which counts each operand once. This is for memory that is not an operand.
  void AddBytes(int64_t bytes) { bytes_ += bytes; }

  template <typename Arguments>
  void Launch(const Arguments& arguments, const Grid& grid) const {
    Launch(SymbolOf(arguments), grid, &arguments);
  }
  // With a thread for each pack of a matrix.
  template <typename Arguments>
  void LaunchOverPacks(const Arguments& arguments, int64_t rows, int64_t width) const {
    const int64_t packs = rows * CeilDivide(width, kPack);
    Launch(arguments, {CeilDivide(packs, Arguments::kMaxThreads), Arguments::kMaxThreads});
  }

  static int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }

 private:
  Array Hold(const at::Tensor& tensor);
  void Launch(const char* symbol, const Grid& grid, const void* arguments) const;

  at::Device device_;
  c10::SmallVector<at::Tensor, 12> operands_;
  int64_t bytes_ = 0;
};

// Whether its last dimension is dense, and a RowMap can describe the others.
bool HasRowMap(const at::Tensor& tensor);

// A kernel that keeps a row in registers takes rows up to this wide.
constexpr int64_t kMaxRowWidth = RowNormForward::kMaxThreads * kPack;

// How a block of such a kernel is laid over rows: see ReduceRow.
struct RowBlock {
  explicit RowBlock(int64_t width);

  int lanes;
  int rows;
  int threads;
};

// [..., rows, width] to [..., width] in `type`, in a fixed order.
at::Tensor SumOverRows(const at::Tensor& terms, at::ScalarType type);

// For autograd functions.

using torch::autograd::AutogradContext;
using OptionalTensor = std::optional<at::Tensor>;

inline OptionalTensor IfDefined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

template <typename Settings>
struct SettingsHolder : torch::CustomClassHolder {
  explicit SettingsHolder(Settings value) : settings(std::move(value)) {}
  Settings settings;
};

// Keeps what is not a tensor for the backward pass.
template <typename Settings>
void SaveSettings(AutogradContext* context, const Settings& settings) {
  context->saved_data["settings"] = c10::IValue::make_capsule(c10::make_intrusive<SettingsHolder<Settings>>(settings));
}

template <typename Settings>
Settings SavedSettings(AutogradContext* context) {
  return c10::static_intrusive_pointer_cast<SettingsHolder<Settings>>(context->saved_data["settings"].toCapsule())
      ->settings;
}

}  // namespace dalle2::gpu
