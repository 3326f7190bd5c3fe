#include "dalle2/distributed/state_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"

namespace dalle2 {

absl::StatusOr<StateMemory> StateMemory::Create(ParallelConfig::Offload offload, at::Device device,
                                                const std::filesystem::path& folder, int64_t elements) {
  StateMemory memory(offload == ParallelConfig::none ? device : at::kCPU);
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
                   : at::zeros({elements}, device_);
}

void StateMemory::Advise(const at::Tensor& tensor, int advice) const {
  if (on_disk() && tensor.defined() && tensor.is_alias_of(file_)) madvise(tensor.data_ptr(), tensor.nbytes(), advice);
}

void StateMemory::Prefetch(const at::Tensor& tensor) const { Advise(tensor, MADV_WILLNEED); }
void StateMemory::Evict(const at::Tensor& tensor) const { Advise(tensor, MADV_DONTNEED); }

}  // namespace dalle2
