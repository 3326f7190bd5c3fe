#include "dalle2/training/init_from.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"

namespace dalle2 {

absl::Status LoadWeights(Communicator& group, const TrainConfig& /*config*/, const Path& run_or_checkpoint,
                         const Pieces& weights) {
  constexpr std::string_view kKey = "train.init_from";
  // That run may be saving just now, and all ranks must take the same checkpoint.
  ASSIGN_OR_RETURN(const std::string folder, FromRankZero(
                                                 group,
                                                 [&]() -> absl::StatusOr<std::string> {
                                                   const absl::StatusOr<Path> found = FindCheckpoint(run_or_checkpoint);
                                                   RETURN_IF_ERROR(At(kKey, found.status()));
                                                   return found->string();
                                                 }));
  absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(folder);
  const absl::StatusOr<bool> averaged = reader.ok() ? reader->ReadWeightPieces(weights, true) : reader.status();
  RETURN_IF_ERROR(AllReduceStatus(group, At(kKey, averaged.status())));
  LOG(INFO) << "Starting from the " << (*averaged ? "EMA" : "live") << " weights of " << folder << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
