#include "dalle2/meta/meta_gpu.h"

#include "ATen/EmptyTensor.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "dalle2/meta/cuda_operators.h"
#include "torch/library.h"

namespace dalle2 {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::MAIA);

thread_local std::shared_ptr<CachingAllocator> current_allocator = std::make_shared<CachingAllocator>();

at::Device Device() { return {at::kMAIA, 0}; }

struct Allocator : at::Allocator {
  struct Allocation {
    std::shared_ptr<CachingAllocator> owner;
    int64_t address;
  };

  at::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, Device()};
    auto* allocation = new Allocation{current_allocator, current_allocator->Allocate(static_cast<int64_t>(bytes))};
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(allocation->address), allocation, Free, Device()};
  }

  static void Free(void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    allocation->owner->Free(allocation->address);
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
} allocator;

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<at::kMAIA> {
  at::Device exchangeDevice(at::Device /*device*/) const override { return Device(); }
  at::Device getDevice() const override { return Device(); }
};

at::Tensor Empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                        std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                        std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
}

void BecomeLike(const at::Tensor& tensor, const at::Tensor& like) {
  tensor.set_data(at::empty_strided(like.sizes(), like.strides(), tensor.options()));
}

const at::Tensor& Resize(const at::Tensor& x, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (x.sizes() != size) BecomeLike(x, at::empty(size, at::TensorOptions(at::kMeta), format));
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

at::Tensor CopyFrom(const at::Tensor& /*from*/, const at::Tensor& to, bool /*non_blocking*/) {
  return to.is_cpu() ? to.zero_() : to;
}

at::Scalar Item(const at::Tensor& /*x*/) { return 0; }

at::Tensor OnMeta(const at::Tensor& x) {
  if (!x.defined() || x.device() != Device()) return x;
  return at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta));
}

// The shapes of an operator's results, as tensors on LibTorch's meta device.
Tensors ResultShapes(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  Tensors inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) continue;
    arguments[i] = OnMeta(arguments[i].toTensor());
    if (!declared[i].is_out()) inputs.push_back(arguments[i].toTensor());
  }
  if (op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    op.callBoxed(arguments);
    Tensors results;
    for (const c10::IValue& result : arguments) results.push_back(result.toTensor());
    return results;
  }
  TORCH_CHECK(op.hasTag(at::Tag::pointwise), "the meta GPU does not know the result of ", op.operator_name(),
              ". Add it to dalle2/meta/cuda_operators.cc.");
  // A sum has the same broadcasting, type promotion and strides.
  at::Tensor result = inputs[0];
  for (const at::Tensor& input : inputs) result = result + input;
  return {result};
}

// For every operator that has no kernel of its own here. Most come in their out= form with a result that LibTorch has
// already allocated, and then there is nothing to do.
void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  if (schema.returns().empty()) return;
  Tensors written;
  bool sized = true;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& declared = schema.arguments()[i];
    if (declared.alias_info() == nullptr || !declared.alias_info()->isWrite()) continue;
    written.push_back(arguments[i].toTensor());
    // A caller that leaves the size to the kernel passes an empty vector.
    sized = sized && !(declared.is_out() && written.back().sizes() == at::IntArrayRef{0});
  }
  if (written.empty()) {
    for (const at::Tensor& shape : ResultShapes(op, arguments))
      stack->emplace_back(at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(Device())));
    return;
  }
  if (!sized) {
    const Tensors shapes = ResultShapes(op, arguments);
    for (size_t i = 0; i < written.size(); ++i) BecomeLike(written[i], shapes.at(i));
  }
  stack->insert(stack->end(), written.begin(), written.end());
}

void Register() {
  using torch::Library;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(at::kMAIA)] = new DeviceGuard;
  // A library's kernels last as long as it does.
  const auto library = [](const char* name_space, c10::DispatchKey key) -> Library& {
    return *new Library(Library::IMPL, name_space, key, __FILE__, __LINE__);
  };
  library("_", c10::DispatchKey::MAIA).fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
  Library& kernels = library("aten", c10::DispatchKey::MAIA);
  kernels.impl("empty.memory_format", Empty)
      .impl("empty_strided", EmptyStrided)
      .impl("resize_", Resize)
      .impl("_copy_from", CopyFrom)
      .impl("_local_scalar_dense", Item)
      .impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("_reshape_alias", at::native::_reshape_alias)
      .impl("unfold", at::native::unfold)
      .impl("view", at::native::view);
  AddCudaOperators(kernels, library("aten", c10::DispatchKey::AutogradMAIA));
}

}  // namespace

at::Device MetaGpu() {
  static std::once_flag once;
  std::call_once(once, Register);
  return Device();
}

MetaMemory::MetaMemory()
    : own_(std::make_shared<CachingAllocator>()), enclosing_(std::exchange(current_allocator, own_)) {}

MetaMemory::~MetaMemory() { current_allocator = enclosing_; }

}  // namespace dalle2
