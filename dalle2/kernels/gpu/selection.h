// Whether a GPU kernel of ours runs, or its plain form in ATen. See docs/gpu_kernels.md.
#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <string_view>

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/device/thread.h"

namespace dalle2::gpu {

// Each stands for the forward and the backward pass.
enum Kernel {
  kGroupNorm,
  kLayerNorm,
  kUnitNorm,
  kGated,
  kRotary,
  kTokenShift,
  kSoftmax,
  kCrossEntropy,
  kNoise,
  kDropout,
  kAdamW,
  kCopy,
  kBiasedAttention,  // LibTorch's fused attention, where it takes a bias or a sparse pattern.
  kKernelCount,
};
using KernelSet = std::bitset<kKernelCount>;

inline constexpr std::array<std::string_view, kKernelCount> kKernelNames = {"group norm",
                                                                            "layer norm",
                                                                            "unit-length norm",
                                                                            "gated activation",
                                                                            "rotary embedding",
                                                                            "token shift",
                                                                            "softmax",
                                                                            "cross entropy",
                                                                            "noise",
                                                                            "dropout",
                                                                            "AdamW",
                                                                            "parameter copy",
                                                                            "attention with a bias"};

// For the whole process. At first all are enabled. It returns those that were.
KernelSet EnableOnly(KernelSet kernels);

// Whether the device is one that runs kernels: a GPU, or the meta GPU, where a launch does nothing.
bool HasKernels(at::Device device);

bool Uses(Kernel kernel, at::Device device);
// `x` must also have elements, in fp32 or in 16 bits.
bool Uses(Kernel kernel, const at::Tensor& x);

// The type that autocast would give a product of `x`.
at::ScalarType ProductType(const at::Tensor& x);

// Queues the kernel of that symbol on the device's current stream.
using Launcher = std::function<void(const char* symbol, const Grid& grid, const void* arguments)>;

// Null if such devices have no kernels. Tests give the CPU a launcher.
Launcher& LauncherOf(at::DeviceType type);

// Null in a build without CUDA. Bazel links cuda_launcher.cc or no_cuda_launcher.cc.
Launcher CudaLauncher();

}  // namespace dalle2::gpu
