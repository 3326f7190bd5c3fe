#include "tools/null_gpu/streams.h"

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "tools/null_gpu/common.h"

namespace null_gpu {
namespace {

struct Operation;
// The operations that must finish before a stream is idle, or before an event has happened.
using Dependencies = std::vector<std::shared_ptr<Operation>>;

struct Operation {
  Dependencies after;
  std::function<void()> start;  // Null once it has been called.
  std::function<bool()> finished;
  bool done = false;
};

struct Queues {
  std::map<cudaStream_t, Dependencies> streams;
  std::map<cudaEvent_t, Dependencies> events;
  std::list<std::shared_ptr<Operation>> unfinished;  // Oldest first.
  bool has_thread = false;
};

// It also forgets those that are done.
bool AllDone(Dependencies& operations) {
  std::erase_if(operations, [](const auto& operation) { return operation->done; });
  return operations.empty();
}

// Starts and finishes all that can be. Returns whether the device is idle.
bool Advance() {
  const Lock lock;
  auto& unfinished = Global<Queues>().unfinished;
  for (const std::shared_ptr<Operation>& operation : unfinished) {
    if (!AllDone(operation->after)) continue;
    if (operation->start) operation->start();
    operation->start = nullptr;
    operation->done = operation->finished();
  }
  std::erase_if(unfinished, [](const auto& operation) { return operation->done; });
  return unfinished.empty();
}

// A device goes on while its host does something else.
void RunDevice() {
  WaitUntil([] {
    const Lock lock;
    Global<Queues>().has_thread = !Advance();
    return !Global<Queues>().has_thread;
  });
}

}  // namespace

void WaitUntil(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(500));
}

void Enqueue(cudaStream_t stream, std::function<void()> start, std::function<bool()> finished) {
  const Lock lock;
  auto& queues = Global<Queues>();
  const auto operation = std::make_shared<Operation>(queues.streams[stream], std::move(start), std::move(finished));
  queues.streams[stream] = {operation};
  queues.unfinished.push_back(operation);
  if (Advance() || queues.has_thread) return;
  queues.has_thread = true;
  std::thread(RunDevice).detach();
}

void WaitForStream(cudaStream_t stream) {
  WaitUntil([stream] { return cudaStreamQuery(stream) == cudaSuccess; });
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = NewHandle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock;
  return AllDone(Global<Queues>().streams[stream]) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++CounterOf("sync", "cudaStreamSynchronize");
  WaitForStream(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ++CounterOf("sync", "cudaDeviceSynchronize");
  WaitUntil(Advance);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock;
  Dependencies& own = Global<Queues>().streams[stream];
  AllDone(own);
  for (const std::shared_ptr<Operation>& operation : Global<Queues>().events[event]) {
    if (std::ranges::count(own, operation) == 0) own.push_back(operation);
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = NewHandle<cudaEvent_t>();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock;
  Global<Queues>().events.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock;
  ++CounterOf("event", "cudaEventRecord");
  Global<Queues>().events[event] = Global<Queues>().streams[stream];
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock;
  return AllDone(Global<Queues>().events[event]) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++CounterOf("sync", "cudaEventSynchronize");
  WaitUntil([event] { return cudaEventQuery(event) == cudaSuccess; });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = 1;  // Callers divide by it.
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// Its name and its later arguments differ between CUDA 12 and 13.
#if CUDART_VERSION < 13000
cudaError_t CaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status) asm("cudaStreamGetCaptureInfo_v2");
#else
cudaError_t CaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status) asm("cudaStreamGetCaptureInfo");
#endif
cudaError_t CaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

NULL_GPU_IGNORED(cudaStreamDestroy)
NULL_GPU_IGNORED(cudaThreadExchangeStreamCaptureMode)

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
