#include "dalle2/training/checksums.h"

#include "dalle2/base/hash.h"
#include "dalle2/kernels/word_sum.h"
#include "dalle2/tracking/progress.h"

namespace dalle2 {
namespace {

bool IsWholeWords(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.numel() > 0 && tensor.nbytes() % 8 == 0 &&
         tensor.storage_offset() * tensor.element_size() % 8 == 0;
}

// A CPU can look at the sums at once, and needs no tensor operation for them.
std::vector<int64_t> ChecksumsOnHost(const Tensors& buffers) {
  std::vector<int64_t> sums;
  for (const at::Tensor& buffer : buffers)
    sums.push_back(IsWholeWords(buffer) ? WordSum(buffer) : Checksum(buffer).item<int64_t>());
  return sums;
}

at::Tensor ChecksumsOnDevice(const Tensors& buffers) {
  Tensors checksums;
  for (const at::Tensor& buffer : buffers) checksums.push_back(Checksum(buffer));
  return at::stack(checksums);
}

}  // namespace

at::Tensor Checksum(const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach();
  // ATen sums in int64 by default, and would first copy anything narrower.
  if (IsWholeWords(values)) return values.view({-1}).view(at::kLong).sum();
  const at::Tensor bits = values.view(values.element_size() == 2 ? at::kShort : at::kInt);
  return bits.sum(at::kInt).to(at::kLong);
}

uint64_t CombineChecksums(const Tensors& checksums) {
  uint64_t combined = 0;
  for (const at::Tensor& checksum : checksums) combined = Hash(combined, checksum.item<int64_t>());
  return combined;
}

MemoryGuard::MemoryGuard(Tensors buffers) : buffers_(std::move(buffers)) {
  if (buffers_.empty()) return;
  first_change_ = at::full({}, -1, buffers_[0].options().dtype(at::kLong));
  Seal();
}

void MemoryGuard::Seal() {
  if (buffers_.empty()) return;
  const Stopwatch time;
  if (buffers_[0].is_cpu()) {
    sealed_on_host_ = ChecksumsOnHost(buffers_);
  } else {
    sealed_on_device_ = ChecksumsOnDevice(buffers_);
  }
  host_seconds_ += time.Seconds();
}

void MemoryGuard::Compare(int64_t step) {
  if (buffers_.empty()) return;
  const Stopwatch time;
  if (!buffers_[0].is_cpu()) {
    const at::Tensor has_changed = (ChecksumsOnDevice(buffers_) != sealed_on_device_).any();
    first_change_.masked_fill_(has_changed.logical_and(first_change_ < 0), step);
  } else if (ChecksumsOnHost(buffers_) != sealed_on_host_ && !FirstChange()) {
    first_change_.fill_(step);
  }
  host_seconds_ += time.Seconds();
}

std::optional<int64_t> MemoryGuard::FirstChange() const {
  const int64_t step = buffers_.empty() ? -1 : first_change_.item<int64_t>();
  return step < 0 ? std::nullopt : std::optional(step);
}

}  // namespace dalle2
