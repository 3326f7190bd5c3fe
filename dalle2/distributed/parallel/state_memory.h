// Where the master weights, the moments and the EMA live: on the device, on the host, or in a mapped file.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "c10/core/Event.h"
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
  // The same for weights, which are copied to the device. On the host of a GPU they are pinned.
  at::Tensor ZerosForWeights(int64_t elements);

  // Copies weights to the device. The host does not wait, so it must not change them until it next waits for the
  // device.
  void Upload(const at::Tensor& weights, const at::Tensor& destination) const;

  // These act only on what is in the file. The first starts to read it, and the second lets the kernel have its pages.
  void Prefetch(const at::Tensor& tensor) const;
  void Evict(const at::Tensor& tensor) const;

 private:
  void Advise(const at::Tensor& tensor, int advice) const;

  at::Device device_;  // That the model runs on.
  bool offloaded_ = false;
  at::Tensor file_;
  int64_t taken_ = 0;
};

// A copy from the device to the host, which runs while the host does something else.
class Download {
 public:
  explicit Download(const at::Tensor& tensor);
  at::Tensor Wait() const;

 private:
  at::Tensor host_;
  c10::Event arrival_;
};

}  // namespace dalle2
