#include "dalle2/kernels/gpu/selection.h"

#include <atomic>

#include "dalle2/kernels/dispatch.h"

namespace dalle2::gpu {
namespace {

std::atomic<KernelSet> enabled = ~KernelSet();

}  // namespace

KernelSet EnableOnly(KernelSet kernels) { return enabled.exchange(kernels); }

bool HasKernels(at::Device device) { return LauncherOf(device.type()) != nullptr; }

bool Uses(Kernel kernel, at::Device device) {
  return HasKernels(device) && enabled.load().test(kernel) && !WantsPlainForms();
}

bool Uses(Kernel kernel, const at::Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return Uses(kernel, x.device()) && x.numel() > 0 &&
         (type == at::kFloat || type == at::kHalf || type == at::kBFloat16);
}

at::ScalarType ProductType(const at::Tensor& x) {
  const at::DeviceType device = x.device().type();
  return at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device) : x.scalar_type();
}

Launcher& LauncherOf(at::DeviceType type) {
  static auto& launchers = *[] {
    auto* table = new std::array<Launcher, at::COMPILE_TIME_MAX_DEVICE_TYPES>;
    (*table)[static_cast<size_t>(at::kCUDA)] = CudaLauncher();
    (*table)[static_cast<size_t>(at::kMAIA)] = [](const char*, const Grid&, const void*) {};
    return table;
  }();
  return launchers[static_cast<size_t>(type)];
}

}  // namespace dalle2::gpu
