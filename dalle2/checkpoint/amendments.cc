#include "dalle2/checkpoint/amendments.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {
namespace {

constexpr std::string_view kLogName = "amendments.textproto";
constexpr int kLogFormat = 1;

}  // namespace

absl::StatusOr<Amendments> ReadAmendments(const Path& run_folder, const std::optional<Manifest>& newest) {
  Amendments amendments;
  if (newest) amendments.assign(newest->amendments().begin(), newest->amendments().end());
  const Path path = run_folder / kLogName;
  if (!Exists(path)) return amendments;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  AmendmentLog log;
  const absl::Status parsed = ParseText(text, path.string(), log);
  if (log.format() > kLogFormat) {
    return BadInput(path.string(), " has format ", log.format(), ", and this build reads up to ", kLogFormat,
                    ". Use a newer dalle2.");
  }
  if (!parsed.ok() || !log.has_format()) {
    return BadInput(parsed.ok() ? path.string() + " is empty." : parsed.message(),
                    " Restore the file, or delete it to forget the changes that were made since the last checkpoint.");
  }
  for (const Amendment& amendment : log.amendments()) {
    if (!newest || amendment.step() >= newest->step()) amendments.push_back(amendment);
  }
  return amendments;
}

absl::Status WriteAmendments(const Path& run_folder, const Amendments& amendments) {
  if (amendments.empty()) return RemoveTree(run_folder / kLogName);
  AmendmentLog log;
  log.set_format(kLogFormat);
  log.mutable_amendments()->Assign(amendments.begin(), amendments.end());
  RewriteUrls(log, WithoutCredentials);
  const std::string text = PrintText(log);
  // A run that only resumes may find its disk full for now.
  if (ReadFile(run_folder / kLogName).value_or("") == text) return absl::OkStatus();
  return WriteFileAtomically(run_folder / kLogName, text);
}

int64_t SampleCount(const Manifest& manifest) {
  const Amendment& last =
      manifest.amendments().empty() ? Amendment::default_instance() : *manifest.amendments().rbegin();
  return last.samples() + (manifest.step() - last.step()) * manifest.config().train().global_batch_size();
}

}  // namespace dalle2
