// Kernel launches are counted by name, with their thread blocks. As on a GPU, one with an impossible grid fails.

#include <cuda.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tools/null_gpu/common.h"
#include "tools/null_gpu/device.h"

namespace null_gpu {
namespace {

struct Kernel {
  explicit Kernel(const char* name) : launches(CounterOf("kernel", name)), blocks(CounterOf("blocks", name)) {}

  Counter& launches;
  Counter& blocks;
};

// By the addresses of their host stubs.
struct Kernels {
  std::unordered_map<const void*, const char*> names;
  std::unordered_map<const void*, Kernel> launched;
};

// What stands between <<< and >>>.
struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local std::vector<LaunchShape> pushed_shapes;

Kernel* KernelOf(const void* stub) {
  const Lock lock;
  auto& kernels = Global<Kernels>();
  const char* name = kernels.names[stub];
  return &kernels.launched.try_emplace(stub, name == nullptr ? "unregistered" : name).first->second;
}

cudaError_t Launch(void* kernel, dim3 grid, dim3 block) {
  const size_t threads = size_t{block.x} * block.y * block.z;
  const bool block_fits = threads > 0 && threads <= 1024 && block.z <= 64;
  const bool grid_fits =
      std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= 65535;
  if (!block_fits || !grid_fits) return Fail(cudaErrorInvalidConfiguration);
  ++static_cast<Kernel*>(kernel)->launches;
  static_cast<Kernel*>(kernel)->blocks += int64_t{grid.x} * grid.y * grid.z;
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

// The calls that nvcc generates.

void** __cudaRegisterFatBinary(void* /*binary*/) { return NewHandle<void**>(); }
NULL_GPU_IGNORED(__cudaRegisterFatBinaryEnd)
NULL_GPU_IGNORED(__cudaUnregisterFatBinary)
NULL_GPU_IGNORED(__cudaRegisterVar)

// It has more arguments, which do not matter here.
void __cudaRegisterFunction(void** /*binary*/, const char* stub, char* /*function*/, const char* name) {
  const Lock lock;
  Global<Kernels>().names[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_shapes.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const LaunchShape shape = pushed_shapes.back();
  pushed_shapes.pop_back();
  *grid = shape.grid;
  *block = shape.block;
  *shared_bytes = shape.shared_bytes;
  *stream = shape.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, const void* stub) {
  *kernel = KernelOf(stub);
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block) { return Launch(kernel, grid, block); }

// The runtime.

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** /*arguments*/, size_t /*shared_bytes*/,
                             cudaStream_t /*stream*/) {
  return Launch(KernelOf(stub), grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** /*arguments*/) {
  return Launch(KernelOf(stub), config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*stub*/) {
  const cudaDeviceProp gpu = PropertiesOf(0);
  *attributes = {};
  attributes->maxThreadsPerBlock = gpu.maxThreadsPerBlock;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 10 * gpu.major + gpu.minor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* /*stub*/, int threads,
                                                                   size_t /*shared_bytes*/, unsigned /*flags*/) {
  *blocks = std::clamp(2048 / std::max(threads, 1), 1, 32);
  return cudaSuccess;
}

NULL_GPU_IGNORED(cudaFuncSetAttribute)

// dalle2 loads its own kernels as a library. Their handles then take the place of stubs.

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* /*jit_options*/,
                                void** /*jit_values*/, unsigned /*jit_count*/, cudaLibraryOption* /*options*/,
                                void** /*values*/, unsigned /*count*/) {
  constexpr uint32_t kFatbinMagic = 0xBA55ED50;
  if (*static_cast<const uint32_t*>(code) != kFatbinMagic) return Fail(cudaErrorInvalidKernelImage);
  *library = static_cast<cudaLibrary_t>(const_cast<void*>(code));
  return cudaSuccess;
}

// The code must hold the name. NULL_GPU_LOST_KERNEL names one that the first GPU does not find.
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  const std::string_view code(reinterpret_cast<const char*>(library), reinterpret_cast<const uint64_t*>(library)[1]);
  const char* lost = getenv("NULL_GPU_LOST_KERNEL");
  int device = 0;
  cudaGetDevice(&device);
  const bool is_lost = lost != nullptr && std::string_view(lost) == name && device == 0;
  if (is_lost || code.find(name) == std::string_view::npos) return Fail(cudaErrorSymbolNotFound);
  *kernel = NewHandle<cudaKernel_t>();
  const Lock lock;
  Global<Kernels>().names[*kernel] = name;
  return cudaSuccess;
}

// The driver gets the kernels that PyTorch compiles while it runs.

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  *module = NewHandle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule /*module*/, const char* name) {
  ++CounterOf("compiled", name);
  *kernel = reinterpret_cast<CUfunction>(new Kernel(name));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned /*shared_bytes*/, CUstream /*stream*/,
                        void** /*arguments*/, void** /*extra*/) {
  const cudaError_t error = Launch(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
  return error == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
