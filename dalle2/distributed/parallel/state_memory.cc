#include "dalle2/distributed/parallel/state_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/distributed/platform/gpu.h"

namespace dalle2 {

absl::StatusOr<StateMemory> StateMemory::Create(ParallelConfig::Offload offload, at::Device device,
                                                const std::filesystem::path& folder, int64_t elements) {
  StateMemory memory(device);
  memory.offloaded_ = offload != ParallelConfig::none;
  if (offload != ParallelConfig::disk) return memory;
  const int64_t bytes = 4 * elements;
  const auto refused = [&](int error) {
    return BadInput("parallel.offload needs ", FormatBytes(bytes), " in ", folder.string(), ": ", std::strerror(error),
                    ". Set parallel.offload_dir.");
  };
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  std::string name = folder / ".offload-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return refused(errno);
  unlink(name.c_str());
  const absl::Cleanup close_it = [descriptor] { close(descriptor); };
  // A page that found the disk full would kill the process.
  if (const int error = posix_fallocate(descriptor, 0, bytes); error != 0) return refused(error);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) return refused(errno);
  memory.file_ = at::from_blob(mapped, {elements}, [bytes](void* start) { munmap(start, bytes); }, at::kFloat);
  return memory;
}

at::Tensor StateMemory::Zeros(int64_t elements) {
  return on_disk() ? file_.narrow(0, std::exchange(taken_, taken_ + elements), elements).variable_data()
                   : at::zeros({elements}, offloaded_ ? at::kCPU : device_);
}

at::Tensor StateMemory::ZerosForWeights(int64_t elements) {
  return offloaded_ && !on_disk() && device_.is_cuda() ? PinnedZeros(elements) : Zeros(elements);
}

void StateMemory::Upload(const at::Tensor& weights, const at::Tensor& destination) const {
  // A mapped file cannot be pinned, so its weights go through a pinned buffer.
  const bool staged = on_disk() && device_.is_cuda();
  destination.copy_(staged ? weights.pin_memory() : weights, /*non_blocking=*/true);
}

void StateMemory::Advise(const at::Tensor& tensor, int advice) const {
  if (on_disk() && tensor.defined() && tensor.is_alias_of(file_)) madvise(tensor.data_ptr(), tensor.nbytes(), advice);
}

void StateMemory::Prefetch(const at::Tensor& tensor) const { Advise(tensor, MADV_WILLNEED); }
void StateMemory::Evict(const at::Tensor& tensor) const { Advise(tensor, MADV_DONTNEED); }

Download::Download(const at::Tensor& tensor) : host_(tensor), arrival_(tensor.device().type()) {
  if (tensor.is_cpu()) return;
  host_ = at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(tensor.is_cuda()));
  host_.copy_(tensor, /*non_blocking=*/true);
  arrival_.record(c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device()));
}

at::Tensor Download::Wait() const {
  if (arrival_.was_marked_for_recording()) arrival_.synchronize();
  return host_;
}

}  // namespace dalle2
