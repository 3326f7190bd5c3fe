#include "dalle2/distributed/comm/simulated_group.h"

namespace dalle2 {

void SimulatedGroup::Mail::Send(int from, int to, const at::Tensor& tensor) {
  const absl::MutexLock lock(mutex_);
  queues_[{from, to}].push_back(tensor.clone());
}

at::Tensor SimulatedGroup::Mail::Receive(int from, int to) {
  const absl::MutexLock lock(mutex_);
  std::deque<at::Tensor>& queue = queues_[{from, to}];
  const auto ready = [&] { return !queue.empty() || error_ != nullptr; };
  mutex_.Await(absl::Condition(&ready));
  if (error_ != nullptr) std::rethrow_exception(error_);
  at::Tensor tensor = queue.front();
  queue.pop_front();
  return tensor;
}

void SimulatedGroup::Mail::Fail(std::exception_ptr error) {
  const absl::MutexLock lock(mutex_);
  error_ = std::move(error);
}

void SimulatedGroup::Exchange(int peer, const Tensors& out, const Tensors& in) {
  for (const at::Tensor& tensor : out) {
    if (tensor.is_cpu()) mail_->Send(rank_, peer, tensor);
  }
  for (const at::Tensor& tensor : in) {
    if (tensor.is_cpu()) tensor.copy_(mail_->Receive(peer, rank_));
  }
}

Communicator& SimulatedGroup::Subgroup(const std::vector<int>& ranks) {
  const auto rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  return *subgroups_.emplace_back(std::make_unique<SimulatedGroup>(rank, static_cast<int>(ranks.size()), mail_));
}

}  // namespace dalle2
