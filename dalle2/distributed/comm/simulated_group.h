// One rank of a job whose other ranks do not exist, for finding its memory. Collectives do nothing. Only the host
// tensors of Exchange really travel, between threads, since pipeline stages learn their shapes from them.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

class SimulatedGroup : public Communicator {
 public:
  // Shared by the threads that are ranks.
  class Mail {
   public:
    void Send(int from, int to, const at::Tensor& tensor);
    at::Tensor Receive(int from, int to);
    // Makes every Receive throw this.
    void Fail(std::exception_ptr error);

   private:
    absl::Mutex mutex_;
    std::map<std::pair<int, int>, std::deque<at::Tensor>> queues_;
    std::exception_ptr error_;
  };

  SimulatedGroup(int rank, int size, std::shared_ptr<Mail> mail) : rank_(rank), size_(size), mail_(std::move(mail)) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Wait AllReduce(const at::Tensor& /*tensor*/) override { return Done; }
  Wait ReduceScatter(const at::Tensor& /*part*/, const at::Tensor& /*whole*/) override { return Done; }
  Wait GatherParts(const at::Tensor& /*whole*/, const at::Tensor& /*part*/) override { return Done; }
  Wait AllToAll(const at::Tensor& /*received*/, const at::Tensor& /*whole*/) override { return Done; }
  void Exchange(int peer, const Tensors& out, const Tensors& in) override;
  Communicator& Subgroup(const std::vector<int>& ranks) override;
  uint32_t Vote(uint32_t flags) override { return flags; }
  std::vector<std::string> AllGather(const std::string& bytes) override { return {static_cast<size_t>(size_), bytes}; }
  void Close() override {}

 private:
  static void Done() {}

  int rank_;
  int size_;
  std::shared_ptr<Mail> mail_;
  std::vector<std::unique_ptr<SimulatedGroup>> subgroups_;
};

}  // namespace dalle2
