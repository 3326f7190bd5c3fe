#include "dalle2/training/audit_record.h"

#include <fstream>

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/tracking/run_events.h"
#include "google/protobuf/json/json.h"

namespace dalle2 {
namespace {

bool HasStep(const nlohmann::json& object) {
  return object.is_object() && object.contains("step") && object["step"].is_number_integer();
}

std::map<int64_t, Config> JobsOf(const RunEvents& events) {
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  std::map<int64_t, Config> jobs;
  for (const nlohmann::json& event : events.all()) {
    if (TextOf(event, "event") != "start" || !HasStep(event)) continue;
    const int64_t step = event["step"];
    jobs.erase(jobs.lower_bound(step), jobs.end());
    Config config;
    const bool is_whole = google::protobuf::json::JsonStringToMessage(TextOf(event, "config"), &config, options).ok();
    if (is_whole && config.has_train()) jobs[step] = config;
  }
  return jobs;
}

// A start takes back the digests of the steps that it will take again.
std::map<int64_t, std::string> DigestsOf(const RunEvents& events) {
  std::map<int64_t, std::string> digests;
  for (const nlohmann::json& event : events.all()) {
    if (!HasStep(event)) continue;
    const int64_t step = event["step"];
    if (TextOf(event, "event") == "start") digests.erase(digests.upper_bound(step), digests.end());
    if (TextOf(event, "event") == "digest") digests[step] = TextOf(event, "digest");
  }
  return digests;
}

}  // namespace

absl::StatusOr<AuditRecord> AuditRecord::Read(const Path& run) {
  AuditRecord record;
  // In this order, a live run's checkpoints have their lines, and its lines have their jobs.
  ASSIGN_OR_RETURN(const std::vector<int64_t> saved, CheckpointHistory(run).Steps());
  record.checkpoints.insert(saved.begin(), saved.end());
  std::ifstream file(run / "metrics.jsonl");
  for (std::string line; std::getline(file, line) && !file.eof();) {
    nlohmann::json object = ParseShallowJson(line).value_or(nullptr);
    LOG_IF(WARNING, !HasStep(object)) << "metrics.jsonl has a damaged line after step "
                                      << (record.lines.empty() ? 0 : record.lines.rbegin()->first)
                                      << ", which is not compared.";
    if (!HasStep(object)) continue;
    const int64_t step = object["step"];
    record.lines[step] = std::move(object);
  }
  const RunEvents events(run);
  record.jobs = JobsOf(events);
  record.digests = DigestsOf(events);
  return record;
}

int64_t AuditRecord::LastStep() const {
  return std::max({lines.empty() ? 0 : lines.rbegin()->first, digests.empty() ? 0 : digests.rbegin()->first,
                   checkpoints.empty() ? 0 : *checkpoints.rbegin()});
}

}  // namespace dalle2
