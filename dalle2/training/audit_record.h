// What a run has recorded that `verify` can compare with, and the settings that its steps were taken with. Reading it
// takes no lock and writes nothing, so the run may be live.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/file.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

struct AuditRecord {
  static absl::StatusOr<AuditRecord> Read(const Path& run);

  // The last step that is logged, has a digest or is saved.
  int64_t LastStep() const;

  std::map<int64_t, nlohmann::json> lines;  // Of metrics.jsonl, by step.
  std::map<int64_t, std::string> digests;   // Of events.jsonl.
  std::set<int64_t> checkpoints;
  // Each job's config, by the step that the job went on from. A job whose steps were all taken again is left out.
  std::map<int64_t, Config> jobs;
};

}  // namespace dalle2
