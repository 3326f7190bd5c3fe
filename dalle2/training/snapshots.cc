#include "dalle2/training/snapshots.h"

#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"

namespace dalle2 {
namespace {

Manifest Merged(Manifest manifest, const std::vector<std::string>& parts) {
  std::map<int, DataCursor::Lane> lanes;  // Ranks that share a lane agree on it.
  std::map<std::string, StoredTensor> tensors;
  for (const std::string& bytes : parts) {
    Manifest part;
    CHECK(part.ParseFromString(bytes));
    for (const StoredTensor& tensor : part.tensors()) {
      if (const auto [known, added] = tensors.emplace(tensor.name(), tensor); !added)
        known->second.mutable_pieces()->MergeFrom(tensor.pieces());
    }
    for (const DataCursor::Lane& lane : part.cursor().lanes()) lanes[lane.index()] = lane;
  }
  for (const auto& [name, tensor] : tensors) *manifest.add_tensors() = tensor;
  manifest.mutable_cursor()->clear_lanes();
  for (const auto& [index, lane] : lanes) *manifest.mutable_cursor()->add_lanes() = lane;
  return manifest;
}

absl::StatusOr<Manifest> Load(const Path& folder, Pieces state) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  if (!reader.manifest().config().ema().enabled())
    std::erase_if(state, [](const Piece& piece) { return piece.name.starts_with("ema/"); });
  RETURN_IF_ERROR(reader.ReadPieces(state));
  return reader.manifest();
}

double CostOf(const Manifest& manifest, const std::string& metric) {
  const MonitorState& monitor = manifest.monitor();
  if (monitor.metric() == metric && monitor.has_last() && monitor.last_step() == manifest.step()) return monitor.last();
  if (manifest.has_live_val_loss() && metric == "val_loss") return manifest.live_val_loss();
  return manifest.has_val_loss() && metric == (manifest.config().ema().enabled() ? "val_loss_ema" : "val_loss")
             ? manifest.val_loss()
             : INFINITY;
}

// The manifest, without its large parts.
Manifest SummaryOf(const Path& folder) {
  Manifest manifest = ReadManifest(folder).value_or(Manifest());
  manifest.clear_tensors();
  manifest.clear_data();
  manifest.clear_cursor();
  // Only a copy gives the memory back.
  return {manifest};
}

absl::Status Verify(const Path& folder) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  return reader.Verify();
}

}  // namespace

void Saver::Begin(Manifest manifest, Pieces share, bool in_background) {
  manifest_ = std::move(manifest);
  const absl::Status begun = OnRankZero(group_, [&] { return history_.Begin(); });
  for (Piece& piece : share) {
    if (in_background && begun.ok())
      piece.values = piece.values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }
  const std::string name = absl::StrFormat("part-%05d.safetensors", group_.rank());
  written_ = std::async(
      std::launch::async,
      [share = std::move(share), draft = history_.Draft(), name, begun]() mutable -> absl::StatusOr<Manifest> {
        UseOneComputeThread();
        RETURN_IF_ERROR(begun);
        return share.empty() ? Manifest() : WriteTensors(draft, name, std::exchange(share, {}));
      });
  if (!in_background) written_.wait();
}

bool Saver::IsWritten() const { return written_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

absl::Status Saver::Finish() {
  absl::StatusOr<Manifest> part = written_.get();
  absl::Status status = AllReduceStatus(group_, part.status());
  if (status.ok()) {
    *part->mutable_cursor() = manifest_.cursor();
    const std::vector<std::string> parts = group_.AllGather(part->SerializeAsString());
    status = OnRankZero(group_, [&] { return Commit(parts); });
  }
  if (!status.ok() && group_.rank() == 0) RemoveTree(history_.Draft()).IgnoreError();
  return status;
}

absl::Status Saver::Commit(const std::vector<std::string>& parts) {
  const Manifest whole = Merged(manifest_, parts);
  std::set<std::string> files;
  for (const StoredTensor& tensor : whole.tensors()) {
    for (const StoredTensor::Piece& piece : tensor.pieces()) files.insert(piece.file());
  }
  for (const std::string& name : files) {
    if (const Path file = history_.Draft() / name; !Exists(file))
      return BadInput("rank 0 cannot see ", file.string(), ". Give an --output_dir that all nodes share.");
  }
  RETURN_IF_ERROR(WriteManifest(history_.Draft(), whole));
  RETURN_IF_ERROR(history_.Commit(whole.step()));
  const CheckpointConfig& config = whole.config().checkpoint();
  const int64_t best = config.keep_best() ? Best(whole.monitor().metric()).second : -1;
  history_.MarkBest(best);
  // A run that has changed its metric also keeps what was best by the earlier ones, which it can no longer compare.
  std::set<int64_t> bests = {best};
  for (const std::string& metric : config.keep_best() ? WatchedMetrics() : std::set<std::string>())
    bests.insert(Best(metric).second);
  const absl::Status pruned = history_.Prune(config.keep_last(), [&](int64_t step) {
    return bests.contains(step) || (config.keep_every_steps() > 0 && step % config.keep_every_steps() == 0);
  });
  LOG_IF(WARNING, !pruned.ok()) << "an old checkpoint is not deleted: " << pruned.message();
  return absl::OkStatus();
}

std::set<std::string> Saver::WatchedMetrics() const {
  std::set<std::string> metrics;
  for (const auto& [step, manifest] : summaries_) metrics.insert(manifest.monitor().metric());
  return metrics;
}

std::pair<double, int64_t> Saver::Best(const std::string& metric) {
  std::pair<double, int64_t> best = {INFINITY, -1};
  for (const int64_t step : history_.Steps().value_or(std::vector<int64_t>())) {
    if (!summaries_.contains(step)) summaries_[step] = SummaryOf(history_.Folder(step));
    best = std::min(best, {CostOf(summaries_[step], metric), step});
  }
  return best;
}

absl::StatusOr<std::optional<Manifest>> LoadSnapshot(Communicator& group, const CheckpointHistory& history,
                                                     const Pieces& state) {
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
    const bool doubted = AnyRank(group, absl::IsDataLoss(manifest.status()));
    const absl::Status status =
        OnRankZero(group, [&] { return doubted ? Verify(history.Folder(step)) : absl::OkStatus(); });
    if (absl::IsDataLoss(status)) {
      damaged.emplace_back(step, status);
      continue;
    }
    RETURN_IF_ERROR(AllReduceStatus(group, manifest.status()));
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

}  // namespace dalle2
