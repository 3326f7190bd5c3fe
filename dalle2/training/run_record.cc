#include "dalle2/training/run_record.h"

#include <unistd.h>

#include <atomic>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/io/transport/url.h"
#include "dalle2/tracking/allocation.h"
#include "dalle2/tracking/run_changes.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/time_account.h"
#include "dalle2/training/run_folder.h"
#include "google/protobuf/json/json.h"

namespace dalle2 {
namespace {

const double process_began = SecondsSince1970();
// When this process last closed a record: that of an earlier phase, or of a recipe's earlier stage.
std::atomic<double> last_closed = 0;

// What the report needs to account for the time before this start. `last_logged` is the end of the old metrics.
nlohmann::json DescribeBeginning(const std::optional<StepAt>& last_logged) {
  nlohmann::json allocation = DescribeAllocation(CurrentEnvironment(), absl::StrCat(HostName(), " ", getppid()));
  if (last_closed > 0) allocation.erase("began");
  nlohmann::json beginning = {{"began", std::max(process_began, last_closed.load())}, {"allocation", allocation}};
  if (last_logged) beginning["last_logged"] = {{"step", last_logged->step}, {"time", last_logged->time}};
  return beginning;
}

void WarnIfLost(const absl::Status& status) {
  if (status.ok()) return;
  LOG_FIRST_N(WARNING, 3) << "a line of the metrics is lost: " << status.message();
}

nlohmann::json AsJson(const google::protobuf::Message& message) {
  google::protobuf::json::PrintOptions options;
  options.preserve_proto_field_names = options.unquote_int64_if_possible = true;
  std::string text;
  return google::protobuf::json::MessageToJsonString(message, &text, options).ok()
             ? nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false)
             : nlohmann::json::object();
}

}  // namespace

absl::Status RunRecord::Open(const Config& last_config, int64_t step, int64_t last_step, const std::string& build,
                             const std::string& run_id, const PlateauMonitor& monitor) {
  return OnRankZero(*job_.group, [&]() -> absl::Status {
    // A run that resumes has one already, and its disk may be full for now.
    if (const absl::Status written = WriteResolvedConfig(folder_, given_, last_config); step == 0)
      RETURN_IF_ERROR(written);
    std::optional<StepAt> last_logged;
    const bool has_lines = MetricsReader(folder_).Read(/*to_the_end=*/true, [&](const LoggedStep& logged) {
      if (const std::optional<StepAt> point = StepAt::Of(logged)) last_logged = point;
    });
    const bool has_logged = step == 0 && has_lines;
    ASSIGN_OR_RETURN(log_, MetricsLog::Open(folder_ / "metrics.jsonl", step));
    run_id_ = run_id.empty() && has_logged ? TextOf(RunEvents(folder_).Last("start"), "run_id") : run_id;
    if (run_id_.empty()) run_id_ = NewRunId();
    Config shown = config_;
    RewriteUrls(shown, WithoutCredentials);
    nlohmann::json start = {{"run_id", run_id_},
                            {"last_step", last_step},
                            {"build", build},
                            {"ranks", job_.group->size()},
                            {"device", job_.device.is_cpu() ? "CPU" : "GPU"},
                            {"config", AsJson(shown)},
                            {"wandb", AsJson(config_.tracker().wandb())}};
    if (config_.stopping().has_metric())
      start.update({{"metric", monitor.state().metric()}, {"higher_is_better", monitor.higher_is_better()}});
    start.update(DescribeBeginning(last_logged));
    AddEvent(folder_, "start", step, start);
    return absl::OkStatus();
  });
}

bool RunRecord::HasEvaluation(int64_t step) const {
  return AnyRank(*job_.group, log_ && log_->Has(step, kEvaluationTime));
}

void RunRecord::StartTracker() {
  if (log_) tracker_.emplace(folder_, config_.tracker());
}

void RunRecord::AddStep(int64_t step, Metrics metrics) {
  metrics.emplace_back("time", SecondsSince1970());
  if (log_) WarnIfLost(log_->Append(step, metrics));
}

void RunRecord::AddDigest(int64_t step, const std::string& digest) {
  if (log_) AddEvent(folder_, "digest", step, {{"digest", digest}});
}

void RunRecord::AddEvaluation(int64_t step, const Metrics& metrics) {
  if (log_) WarnIfLost(log_->Amend(step, metrics));
}

void RunRecord::AddCaptions(int64_t step, const std::vector<std::string>& captions) {
  if (log_ && std::exchange(captions_, captions) != captions)
    AddEvent(folder_, "captions", step, {{"captions", captions}});
}

void RunRecord::AddRemark(int64_t step, const std::string& text) {
  LOG(INFO) << text;
  if (log_) AddEvent(folder_, "remark", step, {{"text", text}});
}

void RunRecord::AddAmendments(int64_t step, const std::vector<Amendment>& amendments) {
  if (!log_) return;
  std::set<std::pair<int64_t, std::string>> recorded;
  for (const Amendment& amendment : amendments)
    recorded.emplace(amendment.step(), absl::StrJoin(amendment.changes(), "; "));
  const std::set<std::pair<int64_t, std::string>> shown = AmendmentsIn(RunEvents(folder_));
  for (const auto& [after, text] : shown) {
    if (after < step || recorded.contains({after, text})) continue;
    LOG(INFO) << "An earlier amendment after step " << after << " is taken back: " << text << ".";
    AddEvent(folder_, "withdraw", after, {{"text", text}});
  }
  for (const auto& [after, text] : recorded) {
    if (after != step) continue;
    LOG(INFO) << "Amended after step " << step << ": " << text << ".";
    // A job that is killed before its next save makes the same amendment again.
    if (!shown.contains({after, text})) AddEvent(folder_, "amend", step, {{"text", text}});
  }
}

void RunRecord::AddInitialCheckpoint(const Path& checkpoint) {
  const std::string path = std::filesystem::absolute(checkpoint).lexically_normal();
  if (log_)
    AddEvent(folder_, "init", 0, {{"checkpoint", path}, {"text", absl::StrCat("Took the weights of ", path, ".")}});
}

void RunRecord::AddKernelWarnings(int64_t step) {
  if (!log_) return;
  for (const std::string& text : job_.kernel_warnings) AddEvent(folder_, "remark", step, {{"text", text}});
}

void RunRecord::Sync(int64_t step, const std::string& skipped) {
  const std::vector<std::string> all = job_.group->AllGather(skipped);
  if (!log_) return;
  WarnIfLost(log_->Sync());
  std::vector<std::string> reasons;
  for (size_t rank = 0; rank < all.size() && reasons.size() < 16; ++rank) {
    if (!all[rank].empty())
      reasons.push_back(absl::StrCat(all.size() > 1 ? absl::StrCat("rank ", rank, ": ") : "", all[rank]));
  }
  if (std::exchange(skipped_, reasons) != reasons) AddEvent(folder_, "skipped", step, {{"reasons", reasons}});
}

void RunRecord::Close(int64_t step, const End& end) {
  if (log_) AddEvent(folder_, "end", step, {{"text", end.text}, {"done", end.done}, {"unevaluated", end.unevaluated}});
  last_closed = SecondsSince1970();
  if (tracker_) tracker_->Close(!end.hurried);
}

void RunRecord::Abandon() {
  if (tracker_) tracker_->Abandon();
}

}  // namespace dalle2
