// Device memory is a range of addresses with nothing behind them. As on a GPU, a host that touches it crashes. It
// keeps no data, and a copy from it gives zeros.

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "tools/null_gpu/common.h"
#include "tools/null_gpu/device.h"
#include "tools/null_gpu/streams.h"

namespace null_gpu {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 42;
constexpr size_t kPage = size_t{2} << 20;

struct Allocation {
  size_t bytes;
  int device;
};
using Allocations = std::map<const char*, Allocation>;

struct Memory {
  Memory() {
    void* range = mmap(nullptr, kAddressSpace + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) {
      perror("null GPU: mmap");
      abort();
    }
    start = static_cast<char*>(range) + -reinterpret_cast<uintptr_t>(range) % kPage;
    next = start;
  }

  const size_t capacity = PropertiesOf(0).totalGlobalMem;
  char* start;
  char* next;  // Addresses are never reused, so a use after cudaFree is an error.
  size_t used = 0;
  Allocations on_device;
  Allocations pinned;
};

// The allocation that holds all of these bytes, or null.
const Allocation* Find(const Allocations& all, const void* pointer, size_t bytes = 1) {
  const Lock lock;
  const auto* begin = static_cast<const char*>(pointer);
  auto found = all.upper_bound(begin);
  if (found == all.begin()) return nullptr;
  --found;
  return begin + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

std::string PlaceOf(const void* pointer) {
  if (OnDevice(pointer)) return "device";
  return Find(Global<Memory>().pinned, pointer) == nullptr ? "pageable" : "pinned";
}

// With NULL_GPU_ONES=1, one bool reads as true, and one or four floats as NULL_GPU_FLOAT. That is for hosts that test
// what they read, or divide by it as an offloaded optimizer does.
void ReadFromDevice(void* to, size_t bytes) {
  static const bool ones = Setting("NULL_GPU_ONES", 0) != 0;
  static const auto number = static_cast<float>(Setting("NULL_GPU_FLOAT", 1));
  memset(to, ones && bytes == sizeof(bool) ? 1 : 0, bytes);
  const bool floats = bytes == sizeof number || bytes == 4 * sizeof number;
  if (ones && floats) std::fill_n(static_cast<float*>(to), bytes / sizeof number, number);
}

}  // namespace

bool OnDevice(const void* pointer) {
  return static_cast<size_t>(static_cast<const char*>(pointer) - Global<Memory>().start) < kAddressSpace;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const Lock lock;
  auto& memory = Global<Memory>();
  const size_t span = (bytes / kPage + 1) * kPage;
  if (memory.used + bytes > memory.capacity || !OnDevice(memory.next + span)) return Fail(cudaErrorMemoryAllocation);
  *pointer = memory.next;
  memory.on_device[memory.next] = {bytes, CurrentDevice()};
  memory.next += span;
  memory.used += bytes;
  Counter& peak = CounterOf("peak", "device bytes");
  peak = std::max<int64_t>(peak, static_cast<int64_t>(memory.used));
  ++CounterOf("memory", "cudaMalloc");
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  const Lock lock;
  const auto freed = Global<Memory>().on_device.extract(static_cast<char*>(pointer));
  if (freed.empty()) return Fail(cudaErrorInvalidValue);
  Global<Memory>().used -= freed.mapped().bytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock;
  *total = Global<Memory>().capacity;
  *free = *total - Global<Memory>().used;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  const Lock lock;
  Global<Memory>().pinned[static_cast<char*>(pointer)] = {bytes, CurrentDevice()};
  CounterOf("memory", "bytes pinned") += static_cast<int64_t>(bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  const Lock lock;
  const bool known = Global<Memory>().pinned.erase(static_cast<char*>(pointer)) == 1;
  return known ? cudaSuccess : Fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  if (posix_memalign(pointer, 4096, bytes) != 0) return Fail(cudaErrorMemoryAllocation);
  return cudaHostRegister(*pointer, bytes, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  const cudaError_t error = cudaHostUnregister(pointer);
  if (error == cudaSuccess) free(pointer);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Lock lock;
  const auto& memory = Global<Memory>();
  *attributes = {};
  if (const Allocation* found = Find(OnDevice(pointer) ? memory.on_device : memory.pinned, pointer)) {
    attributes->type = OnDevice(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = found->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  for (const void* pointer : {static_cast<const void*>(to), from}) {
    if (OnDevice(pointer) && Find(Global<Memory>().on_device, pointer, bytes) == nullptr)
      return Fail(cudaErrorInvalidValue);
  }
  const std::string destination = PlaceOf(to);
  ++CounterOf("copy", PlaceOf(from) + " to " + destination);
  if (destination == "device") return cudaSuccess;
  if (destination == "pageable") WaitForStream(stream);  // Such a copy is never asynchronous.
  if (OnDevice(from)) {
    ReadFromDevice(to, bytes);
  } else {
    memmove(to, from, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaStreamSynchronize(nullptr);
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

NULL_GPU_COUNTED("copy", cudaMemset)
NULL_GPU_COUNTED("copy", cudaMemsetAsync)

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
