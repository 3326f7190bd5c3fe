// The devices and their contexts. They look like A100s, or like H100s or V100s with NULL_GPU_CAPABILITY.

#include "tools/null_gpu/device.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <map>
#include <utility>

#include "tools/null_gpu/common.h"

namespace null_gpu {
namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

int DeviceCount() {
  static const auto count = static_cast<int>(Setting("NULL_GPU_DEVICES", 1));
  return count;
}

CUresult Unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int CurrentDevice() { return current_device; }

cudaError_t Fail(cudaError_t error) {
  last_error = error;
  return error;
}

cudaDeviceProp PropertiesOf(int device) {
  static const auto capability = static_cast<int>(Setting("NULL_GPU_CAPABILITY", 80));
  static const int64_t gib = Setting("NULL_GPU_GIB", 80);
  const bool hopper = capability >= 90;
  cudaDeviceProp gpu{};
  snprintf(gpu.name, sizeof gpu.name, "Null GPU sm_%d", capability);
  gpu.pciBusID = device + 1;
  gpu.uuid.bytes[15] = static_cast<char>(device + 1);
  gpu.major = capability / 10;
  gpu.minor = capability % 10;
  gpu.totalGlobalMem = gib << 30;
  gpu.totalConstMem = 64 << 10;
  gpu.l2CacheSize = 40 << 20;
  gpu.multiProcessorCount = hopper ? 132 : 108;
  gpu.warpSize = 32;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxBlocksPerMultiProcessor = 32;
  gpu.maxGridSize[0] = INT32_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = 65535;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerMultiprocessor = (hopper ? 228 : 164) << 10;
  gpu.sharedMemPerBlockOptin = gpu.sharedMemPerMultiprocessor - 1024;
  gpu.unifiedAddressing = gpu.concurrentKernels = gpu.cooperativeLaunch = gpu.streamPrioritiesSupported = 1;
  return gpu;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = DeviceCount();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= DeviceCount()) return Fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  *gpu = PropertiesOf(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", PropertiesOf(device).pciBusID);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaDeviceProp gpu = PropertiesOf(device);
  const std::map<cudaDeviceAttr, size_t> known = {
      {cudaDevAttrComputeCapabilityMajor, gpu.major},
      {cudaDevAttrComputeCapabilityMinor, gpu.minor},
      {cudaDevAttrMultiProcessorCount, gpu.multiProcessorCount},
      {cudaDevAttrWarpSize, gpu.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, gpu.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, gpu.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, gpu.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, gpu.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, gpu.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, gpu.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu.sharedMemPerMultiprocessor}};
  const auto found = known.find(attribute);
  if (found == known.end()) ++CounterOf("unknown", "device attribute " + std::to_string(attribute));
  *value = found == known.end() ? 0 : static_cast<int>(found->second);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(Unsupported);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static auto* const only = NewHandle<CUcontext>();
  *context = only;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "not supported by the null GPU";
  return CUDA_SUCCESS;
}

NULL_GPU_IGNORED(cuCtxSetCurrent)

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
