#include "dalle2/distributed/comm/attempt.h"

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "dalle2/base/status.h"
#include "dalle2/base/torch.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/faults/fault_record.h"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

// Rank 0 takes the next number from a counter. Another rank cannot tell that number from a stale one, so it leaves a
// random token under each number that it sees, until rank 0 answers the token.
namespace dalle2 {
namespace {

constexpr const char* kCounter = "dalle2/attempts/count";
constexpr absl::Duration kPollPeriod = absl::Milliseconds(50);

std::string TokenKey(int64_t attempt, int rank) { return absl::StrCat("dalle2/attempts/", attempt, "/", rank); }
std::string AnswerKey(const std::string& token) { return "dalle2/attempts/answer/" + token; }

absl::Status NotArrived(const World& world, std::vector<int> absent, std::chrono::seconds timeout) {
  absent.resize(std::min<size_t>(absent.size(), 16));
  return Failure("of ", world.size, " ranks, these did not arrive within ", timeout.count(),
                 " s: ", absl::StrJoin(absent, ", "), ". See their output, or raise parallel.timeout_s.");
}

absl::StatusOr<std::string> Answer(c10d::Store& store, const World& world, std::chrono::seconds timeout) {
  const absl::Time deadline = absl::Now() + absl::FromChrono(timeout);
  const int64_t attempt = store.add(kCounter, 1);
  std::vector<int> absent;
  for (int rank = 1; rank < world.size; ++rank) absent.push_back(rank);
  while (!absent.empty()) {
    if (absl::Now() > deadline) return NotArrived(world, absent, timeout);
    absl::SleepFor(kPollPeriod);
    std::erase_if(absent, [&](int rank) {
      if (!store.check({TokenKey(attempt, rank)})) return false;
      store.set(AnswerKey(store.get_to_str(TokenKey(attempt, rank))), absl::StrCat(attempt));
      return true;
    });
  }
  return absl::StrCat(attempt);
}

absl::StatusOr<std::string> Ask(c10d::Store& store, const World& world, std::chrono::seconds timeout) {
  const absl::Time deadline = absl::Now() + absl::FromChrono(timeout);
  const std::string token = absl::StrCat(NewStartId(), "/", world.rank);
  while (!store.check({AnswerKey(token)})) {
    if (absl::Now() > deadline) return NotArrived(world, {0}, timeout);
    store.set(TokenKey(store.add(kCounter, 0), world.rank), token);
    absl::SleepFor(kPollPeriod);
  }
  return store.get_to_str(AnswerKey(token));
}

}  // namespace

absl::StatusOr<std::string> AgreeOnAttempt(const World& world, std::chrono::seconds timeout) {
  RETURN_IF_ERROR(AddressTowards(world.master_host).status());
  try {
    c10d::TCPStore store(world.master_host,
                         {.port = static_cast<uint16_t>(world.master_port), .waitWorkers = false, .timeout = timeout});
    return world.rank == 0 ? Answer(store, world, timeout) : Ask(store, world, timeout);
  } catch (const c10::DistError& error) {
    return Failure("cannot reach torchrun's store at ", world.master_host, ":", world.master_port, ": ",
                   error.what_without_backtrace(), " Check MASTER_ADDR, MASTER_PORT and the firewall.");
  }
}

}  // namespace dalle2
