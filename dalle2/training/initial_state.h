// Where a job's weights come from: the run's newest checkpoint, train.init_from, or random initialization.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/training/stepper.h"
#include "dalle2/training/task.h"

namespace dalle2 {

struct InitialState {
  std::optional<Manifest> saved;  // Of the checkpoint that the run resumes from.
  Path base;                      // The checkpoint that train.init_from stood for, if that was loaded.
};

// Fills the stepper's weights and optimizer state, from the newest checkpoint that is whole if there is one. All ranks
// call it.
absl::StatusOr<InitialState> LoadInitialState(Communicator& group, const Task& task, const Path& run_folder,
                                              Stepper& stepper);

// Warns if the checkpoint of train.init_from was trained with other frozen models than `frozen`.
void WarnIfEncodersDiffer(const Path& base, std::vector<FrozenModel> frozen);

// Warns if a bitwise run resumes with a setting that changes its rounding.
void WarnIfBitsWillDiffer(const Config& saved, const Config& now);

}  // namespace dalle2
