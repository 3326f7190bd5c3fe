// The steps of a run that `verify` is asked to replay, and the config of each. All of the user's mistakes that need no
// data show here, before anything is computed.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/training/audit_record.h"

namespace dalle2 {

struct Stretch {
  // `checkpoint` may be RUN/checkpoints/step_0, which need not exist, for the run's start. With `steps` of 0 the
  // stretch ends where the record does. The overrides may set only keys that a resume may change.
  static absl::StatusOr<Stretch> Find(const Path& checkpoint, int64_t steps, const std::vector<std::string>& overrides);

  Path run;
  int64_t begin = 0;  // It has the steps from begin + 1 to end.
  int64_t end = 0;
  AuditRecord record;
  Amendments amendments;
  // A config for one process, by the step after which it holds. The first is at `begin`. All have the same device,
  // threads, precision and kernels, which a process chooses once.
  std::map<int64_t, Config> configs;
};

}  // namespace dalle2
