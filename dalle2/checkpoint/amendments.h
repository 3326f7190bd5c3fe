// The record of the changes that were made to a run. See docs/changing_a_run.md.
//
// A checkpoint holds the amendments before its step. DIR/amendments.textproto holds them all, and is written before the
// first step that a change applies to. So a run that is killed before its next save, or that falls back to an older
// checkpoint, makes the same changes at the same steps again.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Oldest first, with at most one for a step.
using Amendments = std::vector<Amendment>;

// `newest` is the manifest of the checkpoint that the run goes on from.
absl::StatusOr<Amendments> ReadAmendments(const Path& run_folder, const std::optional<Manifest>& newest);
// What may be a credential is left out.
absl::Status WriteAmendments(const Path& run_folder, const Amendments& amendments);

// The samples that a run had trained on when it saved this checkpoint.
int64_t SampleCount(const Manifest& manifest);

}  // namespace dalle2
