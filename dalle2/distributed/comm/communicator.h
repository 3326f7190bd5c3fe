// How ranks talk. A lone process is a group of one, so no caller asks whether it is distributed.
// All ranks must make the same calls in the same order, from one thread. A lost rank shows as an exception.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

class Activity;

class Communicator {
 public:
  // Call it before the result is used. On a GPU it makes the stream wait, and not the host.
  using Wait = std::function<void()>;

  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Starts to sum a tensor over the ranks, in place. All get the same bits. It may be on the host or on the device.
  virtual Wait AllReduce(const at::Tensor& tensor) = 0;

  // Each takes flat tensors, in which `whole` is a part for each rank. A part may be a view of its own place there.
  // The sum of all ranks' part r goes to rank r.
  virtual Wait ReduceScatter(const at::Tensor& part, const at::Tensor& whole) = 0;
  virtual Wait GatherParts(const at::Tensor& whole, const at::Tensor& part) = 0;
  // Rank r's part s becomes rank s's part r.
  virtual Wait AllToAll(const at::Tensor& received, const at::Tensor& whole) = 0;

  // Sends `out` to a rank and receives `in` from it, as one operation, which that rank must mirror. The tensors are
  // contiguous, and all on the host or all on the device. Only those two ranks call it.
  virtual void Exchange(int peer, const Tensors& out, const Tensors& in) = 0;

  // The group of these ranks, which all call it. It lives as long as this one, and is closed with it.
  virtual Communicator& Subgroup(const std::vector<int>& ranks) = 0;

  // The bitwise OR of all ranks' flags. It blocks for log2(size) messages, and never touches the device.
  virtual uint32_t Vote(uint32_t flags) = 0;

  // Each rank's bytes, by rank. It never touches the device.
  virtual std::vector<std::string> AllGather(const std::string& bytes) = 0;

  // Ends a job that all ranks have finished together.
  virtual void Close() = 0;

  // What this rank tells the job's watchdog. It is null if the group has no watchdog, as a group of one has not.
  virtual std::shared_ptr<Activity> activity() const { return nullptr; }
};

std::unique_ptr<Communicator> GroupOfOne();

// Whether `condition` holds on any rank.
bool AnyRank(Communicator& group, bool condition);

// The error of the first rank that has one, on all ranks, so that they fail together.
absl::Status AllReduceStatus(Communicator& group, const absl::Status& status);

// Rank 0's bytes, on all ranks. The other ranks' are ignored.
std::string Broadcast(Communicator& group, const std::string& bytes);

// Runs `work` on rank 0 and gives its result to all.
absl::StatusOr<std::string> FromRankZero(Communicator& group, const std::function<absl::StatusOr<std::string>()>& work);
absl::Status OnRankZero(Communicator& group, const std::function<absl::Status()>& work);
// For work that may outlast parallel.timeout_s. The ranks keep voting meanwhile, so `work` must not use the group.
absl::Status LongWorkOnRankZero(Communicator& group, const std::function<absl::Status()>& work);

// Whether `status` came from one of the above, on a rank other than 0. That rank leaves it to rank 0 to report.
bool IsReportedElsewhere(const absl::Status& status);

}  // namespace dalle2
