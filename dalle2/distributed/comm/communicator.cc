#include "dalle2/distributed/comm/communicator.h"

#include <future>

#include "absl/synchronization/notification.h"
#include "dalle2/base/exceptions.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr std::string_view kReportedElsewhere = "dalle2/reported_elsewhere";

class Alone : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  Wait AllReduce(const at::Tensor& /*tensor*/) override {
    return [] {};
  }
  Wait ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override { return AllReduce(part.copy_(whole)); }
  Wait GatherParts(const at::Tensor& whole, const at::Tensor& part) override { return AllReduce(whole.copy_(part)); }
  Wait AllToAll(const at::Tensor& received, const at::Tensor& whole) override {
    return AllReduce(received.copy_(whole));
  }
  void Exchange(int /*peer*/, const Tensors& /*out*/, const Tensors& /*in*/) override { LOG(FATAL) << "no other rank"; }
  Communicator& Subgroup(const std::vector<int>& /*ranks*/) override { return *this; }
  uint32_t Vote(uint32_t flags) override { return flags; }
  std::vector<std::string> AllGather(const std::string& bytes) override { return {bytes}; }
  void Close() override {}
};

}  // namespace

std::unique_ptr<Communicator> GroupOfOne() { return std::make_unique<Alone>(); }

bool AnyRank(Communicator& group, bool condition) { return group.Vote(condition ? 1 : 0) != 0; }

absl::Status AllReduceStatus(Communicator& group, const absl::Status& status) {
  if (!AnyRank(group, !status.ok())) return absl::OkStatus();
  const std::vector<std::string> all =
      group.AllGather(static_cast<char>(status.code()) + std::string(status.message()));
  const auto first = std::ranges::find_if(all, [](const std::string& bytes) { return bytes[0] != 0; });
  absl::Status agreed(static_cast<absl::StatusCode>((*first)[0]), first->substr(1));
  if (first != all.begin()) agreed = At(absl::StrCat("rank ", first - all.begin()), agreed);
  if (group.rank() != 0) agreed.SetPayload(kReportedElsewhere, {});
  return agreed;
}

// AllGather would take memory for as many copies as there are ranks.
std::string Broadcast(Communicator& group, const std::string& bytes) {
  std::string shared(std::stoull(group.AllGather(absl::StrCat(bytes.size()))[0]), 0);
  if (group.rank() == 0) shared = bytes;
  if (!shared.empty()) group.AllReduce(at::from_blob(shared.data(), {std::ssize(shared)}, at::kByte))();
  return shared;
}

absl::StatusOr<std::string> FromRankZero(Communicator& group,
                                         const std::function<absl::StatusOr<std::string>()>& work) {
  const absl::StatusOr<std::string> result = group.rank() == 0 ? work() : "";
  RETURN_IF_ERROR(AllReduceStatus(group, result.status()));
  return Broadcast(group, *result);
}

absl::Status OnRankZero(Communicator& group, const std::function<absl::Status()>& work) {
  return AllReduceStatus(group, group.rank() == 0 ? work() : absl::OkStatus());
}

absl::Status LongWorkOnRankZero(Communicator& group, const std::function<absl::Status()>& work) {
  if (group.size() == 1) return work();
  absl::Status status;
  if (group.rank() == 0) {
    absl::Notification done;
    std::future<void> voting = std::async(std::launch::async, [&] {
      while (AnyRank(group, !done.WaitForNotificationWithTimeout(absl::Seconds(1)))) {
      }
    });
    try {
      status = work();
    } catch (const std::exception& error) {
      status = FromException(error);
    }
    done.Notify();
    voting.get();
  } else {
    while (AnyRank(group, false)) {
    }
  }
  return AllReduceStatus(group, status);
}

bool IsReportedElsewhere(const absl::Status& status) { return status.GetPayload(kReportedElsewhere).has_value(); }

}  // namespace dalle2
