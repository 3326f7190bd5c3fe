// How a run goes on when its data changes. See docs/changing_a_run.md.
//
// Each source keeps the rule by which it was first split, so no sample moves between training and held-out data. A
// source keeps its order, and its place in the order, for as long as it can. When its samples change, it begins a new
// epoch in a new order.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/training/phase.h"
#include "dalle2/training/run_options.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// Opens the data of the task's config, and compares it with that of `saved`, which only rank 0 has. A change is an
// error unless the options or the record allow it. It fills in `phase.data` and the phase's new amendment. All ranks
// call it.
absl::StatusOr<TrainingData> OpenDataOfPhase(const Task& task, Communicator& group, const RunOptions& options,
                                             const std::optional<Manifest>& saved, Phase& phase);

// The place from which the phase reads, given its checkpoint's.
DataCursor CursorOfPhase(const Phase& phase, const DataCursor& saved);

}  // namespace dalle2
