#include "dalle2/testing/mock_accelerator.h"

#include <atomic>

#include "ATen/EmptyTensor.h"
#include "ATen/detail/PrivateUse1HooksInterface.h"
#include "ATen/native/CPUFallback.h"
#include "absl/cleanup/cleanup.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "c10/core/impl/alloc_cpu.h"
#include "torch/library.h"

namespace dalle2 {
namespace {

constexpr at::DeviceType kType = at::kPrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::atomic<int64_t> stalls = 0;
thread_local int kernel_depth = 0;  // Copies inside a kernel are the mock's own.

// Asynchronous copies to the host, as destinations and values. They arrive only when the host waits for the device.
std::vector<std::pair<at::Tensor, at::Tensor>> downloads;

void Stall() {
  ++stalls;
  for (const auto& [to, values] : std::exchange(downloads, {})) to.copy_(values);
}

struct MockAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, {kType, 0}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct MockHooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(at::DeviceIndex /*index*/) const override { return true; }
};

struct MockGuard : c10::impl::NoOpDeviceGuardImpl<kType> {
  at::Device exchangeDevice(at::Device /*device*/) const override { return {kType, 0}; }
  at::Device getDevice() const override { return {kType, 0}; }
  c10::Stream getStream(at::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, {kType, 0});
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** /*event*/, const c10::Stream&, at::DeviceIndex, c10::EventFlag) const override {}
  void block(void* /*event*/, const c10::Stream&) const override {}
  void synchronizeEvent(void* /*event*/) const override { Stall(); }
};

// The same memory, seen from the host.
at::Tensor Alias(const at::Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
}

at::Tensor Empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                        std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's signature.
const at::Tensor& Resize(const at::Tensor& x, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (x.sizes() == size) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) x.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (const size_t bytes = x.nbytes() + x.storage_offset() * x.itemsize(); bytes > x.storage().nbytes()) {
    x.storage().set_data_ptr_noswap(allocator.allocate(bytes));
    x.storage().set_nbytes(bytes);
  }
  return x;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (kernel_depth == 0 && non_blocking && to.is_cpu()) {
    downloads.emplace_back(to, Alias(from).clone());
    return to.zero_();
  }
  if (kernel_depth == 0 && !non_blocking && (to.is_cpu() || from.is_cpu())) Stall();
  Alias(to).copy_(Alias(from));
  return to;
}

at::Tensor CopyFromAndResize(const at::Tensor& from, const at::Tensor& to) {
  return CopyFrom(from, to.resize_(from.sizes()), false);
}

at::Scalar Item(const at::Tensor& x) {
  Stall();
  return Alias(x).item();
}

at::Tensor Uploaded(const at::Tensor& x) { return x.defined() ? x.to(MockAccelerator(), /*non_blocking=*/true) : x; }

at::Tensor Convolution(const at::Tensor& x, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, int64_t groups) {
  TORCH_CHECK(x.device() == weight.device(), "convolution mixes devices");
  const at::Tensor host_bias = bias && bias->defined() ? Alias(*bias) : at::Tensor();
  return Uploaded(at::convolution(Alias(x), Alias(weight), host_bias, stride, padding, dilation, transposed,
                                  output_padding, groups));
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> ConvolutionBackward(const at::Tensor& gradient, const at::Tensor& x,
                                                                   const at::Tensor& weight, at::IntArrayRef stride,
                                                                   at::IntArrayRef padding, at::IntArrayRef dilation,
                                                                   bool transposed, at::IntArrayRef output_padding,
                                                                   int64_t groups, std::array<bool, 3> wanted) {
  const auto [of_x, of_weight, of_bias] =
      at::convolution_backward(Alias(gradient), Alias(x), Alias(weight), weight.sizes().slice(0, 1), stride, padding,
                               dilation, transposed, output_padding, groups, wanted);
  return {Uploaded(of_x), Uploaded(of_weight), Uploaded(of_bias)};
}

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  // As on CUDA, a host tensor may take part only as a scalar.
  const auto check = [&](const at::Tensor& x) {
    TORCH_CHECK(!x.defined() || !x.is_cpu() || x.dim() == 0, name, " mixes a host tensor with the accelerator's");
  };
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), check);
  }
  // The host must read their result, or its size.
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) ++stalls;
  ++kernel_depth;
  const absl::Cleanup leave = [] { --kernel_depth; };
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("resize_", Resize);
  library.impl("_copy_from", CopyFrom);
  library.impl("_copy_from_and_resize", CopyFromAndResize);
  library.impl("_local_scalar_dense", Item);
  // Its default for other devices cannot take channels-last.
  library.impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<Fallback>());
  library.impl("convolution_overrideable", Convolution);
  library.impl("convolution_backward_overrideable", ConvolutionBackward);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, MockGuard);

at::Device MockAccelerator() {
  [[maybe_unused]] static const bool registered = [] {
    c10::register_privateuse1_backend("mock");
    c10::SetAllocator(kType, &allocator);
    at::RegisterPrivateUse1HooksInterface(new MockHooks);
    return true;
  }();
  return {kType, 0};
}

int64_t MockAcceleratorStalls() { return stalls; }

}  // namespace dalle2
