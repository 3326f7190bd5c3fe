#include <map>
#include <mutex>

#include "c10/cuda/CUDAException.h"
#include "c10/cuda/CUDAStream.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2::gpu {
namespace {

// What nvcc made of device/kernels.cu. The driver picks the code that fits the GPU.
alignas(16) constexpr unsigned char kFatbin[] = {
#embed "dalle2/kernels/gpu/device/kernels.fatbin"
};

cudaKernel_t FindKernel(const char* symbol) {
  static std::mutex mutex;
  static cudaLibrary_t library = nullptr;
  static auto& kernels = *new std::map<std::string_view, cudaKernel_t>;
  const std::scoped_lock lock(mutex);
  if (library == nullptr)
    C10_CUDA_CHECK(cudaLibraryLoadData(&library, kFatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
  cudaKernel_t& kernel = kernels[symbol];
  if (kernel == nullptr) C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library, symbol));
  return kernel;
}

void Launch(const char* symbol, const Grid& grid, const void* arguments) {
  void* pointers[] = {const_cast<void*>(arguments)};
  C10_CUDA_CHECK(cudaLaunchKernel(static_cast<const void*>(FindKernel(symbol)), dim3(grid.blocks), dim3(grid.threads),
                                  pointers, grid.shared_floats * sizeof(float), c10::cuda::getCurrentCUDAStream()));
}

}  // namespace

Launcher CudaLauncher() { return Launch; }

}  // namespace dalle2::gpu
