#include "dalle2/distributed/comm/pulse.h"

#include <sstream>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace dalle2 {

Pulse Pulse::Parse(const std::string& text) {
  Pulse pulse;
  int state = 0;
  std::istringstream(text) >> pulse.beats >> pulse.calls >> state >> pulse.in_step >> pulse.overdue;
  pulse.state = static_cast<Activity::State>(state);
  return pulse;
}

std::string Pulse::Print() const {
  return absl::StrCat(beats, " ", calls, " ", static_cast<int>(state), " ", in_step, " ", overdue);
}

Blame Blame::Parse(const std::string& text) {
  const std::pair<std::string, std::string> lines = absl::StrSplit(text, absl::MaxSplits('\n', 1));
  std::istringstream numbers(lines.first);
  int kind = 0;
  numbers >> kind;
  Blame blame = {.kind = static_cast<FaultKind>(kind), .text = lines.second};
  for (int rank = 0; numbers >> rank;) blame.culprits.push_back(rank);
  return blame;
}

std::string Blame::Print() const {
  return absl::StrCat(static_cast<int>(kind), " ", absl::StrJoin(culprits, " "), "\n", text);
}

std::string NameRank(const std::vector<std::string>& hosts, int rank) {
  return absl::StrCat("rank ", rank, " on ", hosts[rank]);
}

Blame BlameSilent(const std::vector<std::string>& hosts, std::vector<int> ranks, FaultKind kind) {
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min<size_t>(ranks.size(), 8); ++i) names.push_back(NameRank(hosts, ranks[i]));
  std::string text =
      absl::StrCat(absl::StrJoin(names, ", "), names.size() == 1 ? " has" : " have", " ended, frozen or been cut off.");
  return {kind, std::move(ranks), std::move(text)};
}

Blame BlameAmongLiving(const std::vector<std::string>& hosts, const std::vector<Pulse>& pulses) {
  using enum Activity::State;
  // Of the ranks in that state, the one that is furthest behind. One that is in a step comes first, since a rank that
  // has finished the step may be loading data or saving.
  const auto rank_in = [&](Activity::State state) {
    const auto order = [&](int rank) {
      return std::tuple(!pulses[rank].overdue, !pulses[rank].in_step, pulses[rank].calls);
    };
    std::optional<int> found;
    for (int rank = 0; rank < std::ssize(pulses); ++rank) {
      if (pulses[rank].state == state && (!found || order(rank) < order(*found))) found = rank;
    }
    return found;
  };
  if (const std::optional<int> rank = rank_in(kNcclFailed)) {
    return {FaultKind::kCrash,
            {*rank},
            absl::StrCat("NCCL has failed for ", NameRank(hosts, *rank), ". NCCL_DEBUG=WARN makes it say why.")};
  }
  if (const std::optional<int> rank = rank_in(kGpuComputing))
    return {FaultKind::kHang, {*rank}, NameRank(hosts, *rank) + " is alive, but its GPU is stuck."};
  const auto [fewest, most] = std::ranges::minmax_element(pulses, {}, &Pulse::calls);
  const std::optional<int> elsewhere = rank_in(kElsewhere);
  if (!elsewhere && fewest->calls == most->calls)
    return {FaultKind::kHang, {}, "all ranks are alive and in step, so the network between them is at fault."};
  const int rank = elsewhere.value_or(static_cast<int>(fewest - pulses.begin()));
  const char* how = elsewhere && pulses[rank].in_step ? "stuck in a step." : "stuck or out of step.";
  return {FaultKind::kHang, {rank}, absl::StrCat(NameRank(hosts, rank), " is alive, but ", how)};
}

}  // namespace dalle2
