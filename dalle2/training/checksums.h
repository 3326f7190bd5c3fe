// Cheap checksums, which compare memory with an earlier state of itself or with a replica's. Unlike a digest, they
// depend on the layout, and are never stored.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2 {

// The sum of the tensor's bits as integers, which any single flipped bit changes. It is an int64 scalar on the
// tensor's device, and the host does not wait for it.
at::Tensor Checksum(const at::Tensor& tensor);

// One number for a list of checksums. It waits for their devices.
uint64_t CombineChecksums(const Tensors& checksums);

// Notices if buffers change while nothing should write to them. Only FirstChange makes the host wait.
class MemoryGuard {
 public:
  MemoryGuard() = default;
  // The buffers are on one device. They are sealed as they are now.
  explicit MemoryGuard(Tensors buffers);

  // After each intended change.
  void Seal();
  // Before each intended change, and before FirstChange.
  void Compare(int64_t step);
  // The step of the first comparison that failed.
  std::optional<int64_t> FirstChange() const;
  // The time that the host has spent in Seal and Compare. For buffers on a CPU, that is their whole cost.
  double host_seconds() const { return host_seconds_; }

 private:
  Tensors buffers_;
  // The buffers' checksums at the last Seal. Their device decides which of the two is used.
  std::vector<int64_t> sealed_on_host_;
  at::Tensor sealed_on_device_;
  at::Tensor first_change_;  // An int64 scalar, which is -1 until then.
  double host_seconds_ = 0;
};

}  // namespace dalle2
