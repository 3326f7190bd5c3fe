#include "dalle2/training/rank_selection.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/faults/restarts.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

// The most ranks, up to `available`, that all stages can use. With none, training will say what is wrong.
absl::StatusOr<int> UsableRanks(const std::vector<Recipe::Stage>& stages, const RunOptions& options, int available) {
  std::vector<Config> configs;
  for (const Recipe::Stage& stage : stages) {
    Config& config = configs.emplace_back(stage.config());
    // A batch that is given by rank keeps the size that it had.
    ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(options.folder / stage.name()));
    if (earlier && !config.train().has_global_batch_size())
      config.mutable_train()->set_global_batch_size(earlier->train().global_batch_size());
  }
  for (int ranks = available; ranks > 0; --ranks) {
    if (std::ranges::all_of(configs, [&](const Config& config) { return CanTrainOn(config, ranks); })) return ranks;
  }
  return available;
}

absl::StatusOr<std::vector<int>> RanksToKeep(const std::vector<Recipe::Stage>& stages, const RunOptions& options,
                                             int size) {
  std::vector<RankPlace> places(size);
  for (int rank = 0; rank < size; ++rank) places[rank] = PlaceOfRank(rank);
  const std::vector<int> wrong = RanksOnDevices(places, WrongDevices(options.folder));
  std::vector<int> kept;
  for (int rank = 0; rank < size; ++rank) {
    if (!std::ranges::binary_search(wrong, rank)) kept.push_back(rank);
  }
  if (wrong.empty()) return kept;

  const std::string names =
      absl::StrJoin(wrong, ", ", [&](std::string* out, int rank) { *out += places[rank].Describe(); });
  const std::string cure =
      absl::StrCat("After a repair, run `dalle2 restarts --output_dir=", options.folder.string(), " --repaired=all`.");
  if (kept.empty())
    return BadInput("each device of this job has computed wrong results in this run: ", names, ". Use others. ", cure);
  LOG(WARNING) << "leaving out " << names << ", which computed wrong results in this run. " << cure;
  ASSIGN_OR_RETURN(const int usable, UsableRanks(stages, options, static_cast<int>(kept.size())));
  LOG_IF(WARNING, usable < std::ssize(kept))
      << "the parallel layout can use only " << usable << " of the " << kept.size() << " ranks that are left.";
  kept.resize(usable);
  return kept;
}

}  // namespace

absl::StatusOr<Standby> LeaveOutWrongRanks(const std::vector<Recipe::Stage>& stages, const RunOptions& options,
                                           Meeting& meeting) {
  const auto choose = [&]() -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const std::vector<int> kept, RanksToKeep(stages, options, meeting.world.size));
    return absl::StrJoin(kept, " ");
  };
  ASSIGN_OR_RETURN(const std::string chosen, FromRankZero(*meeting.group, choose));
  std::vector<int> kept;
  for (const std::string_view rank : absl::StrSplit(chosen, ' ')) kept.push_back(std::stoi(std::string(rank)));
  return Standby::KeepOnly(kept, std::chrono::seconds(stages[0].config().parallel().timeout_s()), meeting);
}

}  // namespace dalle2
