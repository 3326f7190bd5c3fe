// All that is specific to CUDA. Bazel links gpu_cuda.cc with --config=cuda, and gpu_none.cc otherwise.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {

struct Gpu {
  std::string name;
  std::string pci_address;  // As in /sys/bus/pci/devices.
  std::string uuid;         // Tells MIG slices of one card apart.
  int64_t memory_bytes;
  int capability;  // 70 for V100, 80 for A100.
};

// "12.9" and "2.32.3", or "" in a build without CUDA.
std::string CudaVersion();
std::string NcclVersion();

// The GPUs that this process may use. With no driver there are none. A driver that does not work is an error.
absl::StatusOr<std::vector<Gpu>> ListGpus();

// Makes this GPU the thread's current device.
at::Device UseGpu(int index);

// Flat fp32 zeros in page-locked host memory, which a GPU can copy from while the host goes on. LibTorch's own pinned
// allocator would round the size up to a power of two.
at::Tensor PinnedZeros(int64_t elements);

// As torch.cuda.max_memory_reserved.
int64_t PeakReservedBytes(at::Device gpu);

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store, const World& world,
                                                  std::chrono::milliseconds timeout);

}  // namespace dalle2
