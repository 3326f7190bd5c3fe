// Checks a node, or all nodes of an allocation, for what training needs.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/distributed/comm/world.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct DoctorOptions {
  Path output_dir;
  bool require_gpus = false;
  bool require_efa = false;
  int64_t all_reduce_bytes = 0;
  int timeout_s = 0;
};

struct Diagnosis {
  std::string report;  // Findings that all ranks share are listed once.
  bool healthy;
};

// All ranks call it, and get the same result.
absl::StatusOr<Diagnosis> Diagnose(const World& world, const DoctorOptions& options);

}  // namespace dalle2
