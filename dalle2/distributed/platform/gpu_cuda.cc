#define USE_C10D_NCCL

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "c10/cuda/CUDACachingAllocator.h"
#include "c10/cuda/CUDAFunctions.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/platform/gpu.h"
#include "torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"

namespace dalle2 {

std::string CudaVersion() { return absl::StrCat(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10); }

std::string NcclVersion() {
  int version = 0;
  ncclGetVersion(&version);
  return absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

absl::StatusOr<std::vector<Gpu>> ListGpus() {
  const auto failed = [](cudaError_t error) {
    return BadInput("CUDA ", CudaVersion(), " cannot start: ", cudaGetErrorString(error), " (error ",
                    static_cast<int>(error), ").");
  };
  std::vector<Gpu> gpus;
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return gpus;
  int count = 0;
  const cudaError_t counted = cudaGetDeviceCount(&count);
  if (counted == cudaErrorNoDevice) return gpus;
  if (counted != cudaSuccess) return failed(counted);
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu{};
    if (const cudaError_t error = cudaGetDeviceProperties(&gpu, index); error != cudaSuccess) return failed(error);
    gpus.push_back({.name = gpu.name,
                    .pci_address = absl::StrFormat("%04x:%02x:%02x.0", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID),
                    .uuid = absl::BytesToHexString({gpu.uuid.bytes, sizeof gpu.uuid.bytes}),
                    .memory_bytes = static_cast<int64_t>(gpu.totalGlobalMem),
                    .capability = 10 * gpu.major + gpu.minor});
  }
  return gpus;
}

at::Device UseGpu(int index) {
  // cuBLAS is deterministic only with a fixed workspace, and reads this when it starts.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(static_cast<at::DeviceIndex>(index));
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

at::Tensor PinnedZeros(int64_t elements) {
  void* data = nullptr;
  const cudaError_t error = cudaHostAlloc(&data, elements * sizeof(float), cudaHostAllocDefault);
  TORCH_CHECK_WITH(OutOfMemoryError, error == cudaSuccess, "cannot pin ", elements * sizeof(float),
                   " bytes of host memory: ", cudaGetErrorString(error), ".");
  // cudaFreeHost waits for the GPU. After an error, the GPU may wait for ever for a rank that is gone, and the process
  // is about to end.
  const auto release = [](void* start) {
    if (std::uncaught_exceptions() == 0) cudaFreeHost(start);
  };
  return at::from_blob(data, {elements}, release, at::kFloat).zero_();
}

int64_t PeakReservedBytes(at::Device gpu) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index()).reserved_bytes[0].peak;
}

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store, const World& world,
                                                  std::chrono::milliseconds timeout) {
  // On an error, c10d's own watchdog would abort the process and name no rank. torchrun asks it to, so these replace.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*replace=*/1);
  setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", /*replace=*/1);
  // For its flight recorder, each rank would poll rank 0's store, and print a stack trace when rank 0 ends first.
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*replace=*/0);
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, world.rank, world.size, options);
}

}  // namespace dalle2
