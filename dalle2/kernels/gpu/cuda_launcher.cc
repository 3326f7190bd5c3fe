#include <map>
#include <mutex>

#include "c10/cuda/CUDAStream.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2::gpu {
namespace {

// What nvcc made of device/kernels.cu. The driver picks the code that fits the GPU.
alignas(16) constexpr unsigned char kFatbin[] = {
#embed "dalle2/kernels/gpu/device/kernels.fatbin"
};

void Check(cudaError_t status, const char* symbol) {
  if (status == cudaSuccess) return;
  // Otherwise LibTorch's next launch would find this error and take it for its own.
  cudaGetLastError();
  TORCH_CHECK(false, "CUDA error in ", symbol, ": ", cudaGetErrorString(status),
              ".\nWith train.kernels=plain, only LibTorch's kernels run.");
}

cudaKernel_t FindKernel(const char* symbol) {
  static std::mutex mutex;
  static cudaLibrary_t library = nullptr;
  static auto& kernels = *new std::map<std::string_view, cudaKernel_t>;
  const std::scoped_lock lock(mutex);
  if (library == nullptr)
    Check(cudaLibraryLoadData(&library, kFatbin, nullptr, nullptr, 0, nullptr, nullptr, 0), symbol);
  cudaKernel_t& kernel = kernels[symbol];
  if (kernel == nullptr) Check(cudaLibraryGetKernel(&kernel, library, symbol), symbol);
  return kernel;
}

void Launch(const char* symbol, const Grid& grid, const void* arguments) {
  void* pointers[] = {const_cast<void*>(arguments)};
  const cudaError_t status =
      cudaLaunchKernel(static_cast<const void*>(FindKernel(symbol)), dim3(grid.blocks), dim3(grid.threads), pointers,
                       grid.shared_floats * sizeof(float), c10::cuda::getCurrentCUDAStream());
  Check(status, symbol);
}

}  // namespace

Launcher CudaLauncher() { return Launch; }

}  // namespace dalle2::gpu
