// Where the master weights, the moments and the EMA live: on the device, on the host, or in a mapped file.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

class StateMemory {
 public:
  // The file has no name, so it goes with the process. All of its `elements` are reserved now.
  static absl::StatusOr<StateMemory> Create(ParallelConfig::Offload offload, at::Device device,
                                            const std::filesystem::path& folder, int64_t elements);
  explicit StateMemory(at::Device device) : device_(device) {}

  bool offloaded() const { return offloaded_; }
  bool on_disk() const { return file_.defined(); }

  // Flat, fp32. `elements` is a multiple of 1024, which is a page.
  at::Tensor Zeros(int64_t elements);

  // These act only on what is in the file. The first starts to read it, and the second lets the kernel have its pages.
  void Prefetch(const at::Tensor& tensor) const;
  void Evict(const at::Tensor& tensor) const;

 private:
  void Advise(const at::Tensor& tensor, int advice) const;

  at::Device device_;
  bool offloaded_ = false;
  at::Tensor file_;
  int64_t taken_ = 0;
};

}  // namespace dalle2
