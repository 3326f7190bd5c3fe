#include "dalle2/training/snapshots.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"

namespace dalle2 {
namespace {

// Whole tensors, in runs of about equal size.
TensorMap ShareToWrite(const TensorMap& state, const Communicator& group) {
  int64_t total = 0;
  for (const auto& [name, tensor] : state) total += tensor.numel();
  TensorMap share;
  int64_t before = 0;
  for (const auto& [name, tensor] : state) {
    if (before * group.size() / total == group.rank()) share[name] = tensor;
    before += tensor.numel();
  }
  return share;
}

Manifest Merged(Manifest manifest, const std::vector<std::string>& parts) {
  std::map<int, DataCursor::Lane> lanes;  // Ranks that share a lane agree on it.
  for (const std::string& bytes : parts) {
    Manifest part;
    CHECK(part.ParseFromString(bytes));
    manifest.mutable_tensors()->MergeFrom(part.tensors());
    for (const DataCursor::Lane& lane : part.cursor().lanes()) lanes[lane.index()] = lane;
  }
  manifest.mutable_cursor()->clear_lanes();
  for (const auto& [index, lane] : lanes) *manifest.mutable_cursor()->add_lanes() = lane;
  return manifest;
}

absl::StatusOr<Manifest> Load(const Path& folder, const TensorMap& state) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  RETURN_IF_ERROR(reader.ReadInto(state));
  return reader.manifest();
}

}  // namespace

absl::Status SaveSnapshot(Communicator& group, const CheckpointHistory& history, const Manifest& manifest,
                          const TensorMap& state) {
  RETURN_IF_ERROR(OnRankZero(group, [&] { return history.Begin(); }));
  const TensorMap share = ShareToWrite(state, group);
  absl::StatusOr<Manifest> part = Manifest();
  if (!share.empty())
    part = WriteTensors(history.Draft(), absl::StrFormat("part-%05d.safetensors", group.rank()), share);
  if (absl::Status written = Agree(group, part.status()); !written.ok()) {
    if (group.rank() == 0) RemoveTree(history.Draft()).IgnoreError();
    return written;
  }
  *part->mutable_cursor() = manifest.cursor();
  const std::vector<std::string> parts = group.AllGather(part->SerializeAsString());
  return OnRankZero(group, [&]() -> absl::Status {
    const Manifest whole = Merged(manifest, parts);
    for (const StoredTensor& tensor : whole.tensors()) {
      if (const Path file = history.Draft() / tensor.pieces(0).file(); !Exists(file)) {
        return BadInput("rank 0 cannot see ", file.string(), ". Give an --output_dir that all nodes share.");
      }
    }
    RETURN_IF_ERROR(WriteManifest(history.Draft(), whole));
    RETURN_IF_ERROR(history.Commit(manifest.step()));
    return history.Prune(manifest.config().checkpoint().keep_last());
  });
}

absl::StatusOr<std::optional<Manifest>> LoadSnapshot(Communicator& group, const CheckpointHistory& history,
                                                     const TensorMap& state) {
  ASSIGN_OR_RETURN(const std::string listed, FromRankZero(
                                                 group,
                                                 [&]() -> absl::StatusOr<std::string> {
                                                   ASSIGN_OR_RETURN(const std::vector<int64_t> steps, history.Steps());
                                                   return absl::StrJoin(steps, " ");
                                                 }));
  std::vector<std::pair<int64_t, absl::Status>> damaged;
  for (const std::string_view word : absl::StrSplit(listed, ' ', absl::SkipEmpty())) {
    const int64_t step = std::stoll(std::string(word));
    absl::StatusOr<Manifest> manifest = Load(history.Folder(step), state);
    // What rank 0 can read is not damaged, whatever another node's mount says.
    const absl::Status status = OnRankZero(group, [&] { return manifest.status(); });
    if (absl::IsDataLoss(status)) {
      damaged.emplace_back(step, status);
      continue;
    }
    RETURN_IF_ERROR(Agree(group, manifest.status()));
    RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
      for (const auto& [newer, fault] : damaged) {
        ASSIGN_OR_RETURN(const Path aside, history.SetAside(newer));
        LOG(WARNING) << fault.message() << " That checkpoint is now " << aside.string()
                     << ", and an older one is used.";
      }
      return absl::OkStatus();
    }));
    return *std::move(manifest);
  }
  if (damaged.empty()) return std::nullopt;
  return OnRankZero(group, [&] {
    return BadInput(damaged[0].second.message(),
                    " No checkpoint of this run is whole. Restore one, or give another --output_dir.");
  });
}

absl::Status LoadWeights(Communicator& group, const Path& run_or_checkpoint, const TensorMap& weights) {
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
  const absl::StatusOr<bool> averaged = reader.ok() ? reader->ReadWeights(weights, true) : reader.status();
  RETURN_IF_ERROR(Agree(group, At(kKey, averaged.status())));
  LOG(INFO) << "Starting from the " << (*averaged ? "EMA" : "live") << " weights of " << folder << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
