#include "dalle2/base/torch.h"

#include <omp.h>

#include "c10/core/Event.h"
#include "c10/core/StreamGuard.h"

namespace dalle2 {

at::Tensor ToDevice(const at::Tensor& tensor, at::Device device) {
  if (tensor.device() == device) return tensor;
  if (device.is_cpu()) return tensor.cpu();  // The caller may read it at once.
  if (!device.is_cuda() || !tensor.is_cpu()) return tensor.to(device, /*non_blocking=*/true);
  // Only a copy from pinned memory is asynchronous. On a stream of its own it also overlaps the kernels that are
  // queued.
  const at::Tensor pinned = tensor.pin_memory();
  if (tensor.nbytes() < (1 << 16)) return pinned.to(device, /*non_blocking=*/true);
  const c10::impl::VirtualGuardImpl backend(device.type());
  const c10::Stream compute = backend.getStream(device);
  static const c10::Stream copies = backend.getNewStream(compute.device());  // A process has one GPU.
  at::Tensor moved;
  c10::Event arrival(device.type());
  {
    const c10::StreamGuard guard(copies);
    moved = pinned.to(device, /*non_blocking=*/true);
    arrival.record(copies);
  }
  arrival.block(compute);
  moved.record_stream(compute);
  return moved;
}

TensorMap ToDevice(const TensorMap& tensors, at::Device device) {
  TensorMap moved;
  for (const auto& [name, tensor] : tensors) moved[name] = ToDevice(tensor, device);
  return moved;
}

TensorMap SliceBatch(const TensorMap& batch, int64_t begin, int64_t end) {
  TensorMap part;
  for (const auto& [name, tensor] : batch) part[name] = tensor.slice(0, begin, end);
  return part;
}

Pieces AsPieces(const TensorMap& tensors) {
  Pieces pieces;
  for (const auto& [name, tensor] : tensors) pieces.push_back({name, tensor.sizes().vec(), 0, tensor});
  return pieces;
}

TensorMap JoinBatches(const std::vector<TensorMap>& batches) {
  TensorMap joined;
  for (const auto& entry : batches.at(0)) {
    Tensors parts;
    for (const TensorMap& batch : batches) parts.push_back(batch.at(entry.first));
    joined[entry.first] = at::cat(parts);
  }
  return joined;
}

void UseOneComputeThread() {
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
}

at::Tensor PerSample(const at::Tensor& values, const at::Tensor& like) {
  std::vector<int64_t> shape(like.dim(), 1);
  shape[0] = values.size(0);
  return values.view(shape);
}

}  // namespace dalle2
