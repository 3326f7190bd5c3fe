#include "dalle2/checkpoint/mirror.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/io/transport/s3_writer.h"

namespace dalle2 {
namespace {

constexpr std::string_view kManifest = "manifest.textproto";
constexpr std::string_view kMetrics = "metrics.jsonl";

}  // namespace

absl::StatusOr<Mirror> Mirror::Open(const Config& config, const Path& run_folder) {
  absl::StatusOr<Url> url = Url::Parse(config.checkpoint().mirror_url());
  RETURN_IF_ERROR(At("checkpoint.mirror_url", url.status()));
  if (url->scheme() != Url::Scheme::kS3) return BadInput("checkpoint.mirror_url must be s3://BUCKET/FOLDER.");
  const DataConfig::Remote& remote = config.data().remote();
  return Mirror(*std::move(url), run_folder,
                Storage({.request = {.timeout_s = remote.timeout_s()}, .retries = remote.retries()}),
                config.checkpoint().keep_last());
}

Url Mirror::UrlOf(int64_t step) const { return root_ / absl::StrCat("checkpoints/step_", step); }

absl::StatusOr<std::vector<int64_t>> Mirror::Steps(bool only_whole) const {
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage_.List(root_ / "checkpoints"));
  std::vector<int64_t> steps;
  for (const FolderEntry& entry : entries) {
    int64_t step = 0;
    if (!absl::SimpleAtoi(absl::StripPrefix(entry.name, "step_"), &step) || UrlOf(step).name() != entry.name) continue;
    std::optional<int64_t> manifest = 0;
    if (only_whole) {
      ASSIGN_OR_RETURN(manifest, storage_.Size(UrlOf(step) / kManifest));
    }
    if (manifest) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater<>());
  return steps;
}

absl::Status Mirror::Restore(const std::function<absl::Status(const Manifest&)>& accept) const {
  // Finds out now, and not at the first save, that the bucket cannot be written to.
  RETURN_IF_ERROR(UploadToS3(folder_ / ".lock", root_ / ".lock", storage_));
  const CheckpointHistory history(folder_);
  ASSIGN_OR_RETURN(const std::vector<int64_t> local, history.Steps());
  ASSIGN_OR_RETURN(const std::vector<int64_t> remote, Steps(/*only_whole=*/true));
  if (remote.empty()) return absl::OkStatus();
  const Url from = UrlOf(remote[0]);
  RETURN_IF_ERROR(history.Begin());
  RETURN_IF_ERROR(storage_.Download(from / kManifest, history.Draft() / kManifest));
  ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(history.Draft()));
  RETURN_IF_ERROR(accept(manifest));
  if (!local.empty() && local[0] >= remote[0]) return RemoveTree(history.Draft());

  LOG(INFO) << "Downloading " << from.Shown() << ".";
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> files, storage_.List(from));
  for (const FolderEntry& file : files) {
    if (file.name.ends_with(".safetensors"))
      RETURN_IF_ERROR(storage_.Download(from / file.name, history.Draft() / Path(file.name).filename()));
  }
  RETURN_IF_ERROR(storage_.Download(root_ / kMetrics, folder_ / ".metrics.mirror"));
  RETURN_IF_ERROR(history.Commit(remote[0]));
  return RenameDurably(folder_ / ".metrics.mirror", folder_ / kMetrics);
}

absl::Status Mirror::Prune(int64_t newest) const {
  ASSIGN_OR_RETURN(const std::vector<int64_t> whole, Steps(/*only_whole=*/true));
  ASSIGN_OR_RETURN(const std::vector<int64_t> all, Steps(/*only_whole=*/false));
  for (const int64_t step : all) {
    const auto place = std::ranges::find(whole, step);
    if (step >= newest || (place != whole.end() && Exists(CheckpointHistory(folder_).Folder(step))) ||
        (place != whole.end() && (keep_ == 0 || place - whole.begin() < keep_)))
      continue;
    const Url url = UrlOf(step);
    if (place != whole.end()) RETURN_IF_ERROR(DeleteFromS3(url / kManifest, storage_));
    RETURN_IF_ERROR(DeleteFolderFromS3(url, storage_));
  }
  return absl::OkStatus();
}

absl::Status Mirror::Upload(int64_t step, const Path& metrics) const {
  const Path from = CheckpointHistory(folder_).Folder(step);
  const Url manifest = UrlOf(step) / kManifest;
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage_.Size(manifest));
  if (size) {
    ASSIGN_OR_RETURN(const std::string theirs, storage_.Read(manifest, 0, *size));
    if (theirs == ReadFile(from / kManifest).value_or("")) return absl::OkStatus();
    RETURN_IF_ERROR(DeleteFromS3(manifest, storage_));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(from));
  for (const std::string& name : names) {
    if (name != kManifest) RETURN_IF_ERROR(UploadToS3(from / name, UrlOf(step) / name, storage_));
  }
  RETURN_IF_ERROR(UploadToS3(metrics, root_ / kMetrics, storage_));
  RETURN_IF_ERROR(UploadToS3(from / kManifest, manifest, storage_));
  return Prune(step);
}

void Mirror::Start(int64_t step) {
  // The run goes on writing to its own.
  const Path metrics = folder_ / ".metrics.mirror";
  const absl::Status copied = WriteFileAtomically(metrics, ReadFile(folder_ / kMetrics).value_or(""));
  upload_ = std::async(std::launch::async, [this, step, metrics, copied] {
    return At(absl::StrCat("step ", step, " is not in checkpoint.mirror_url"),
              copied.ok() ? Upload(step, metrics) : copied);
  });
}

absl::Status Mirror::Wait() { return upload_.valid() ? upload_.get() : absl::OkStatus(); }

}  // namespace dalle2
