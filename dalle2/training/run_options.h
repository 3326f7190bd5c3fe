// What the command line says about a run, beside its config.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "dalle2/io/file.h"

namespace dalle2 {

struct RunOptions {
  Path folder;
  int64_t max_steps = 0;        // Stop and save at this step. 0: at the run's end.
  bool amend = false;           // Resume although the data, or a key that is marked may_amend, has changed.
  Path from;                    // A checkpoint of another run, which this one branches from.
  Path replay;                  // Another run, whose amendments this one makes at the same steps.
  bool has_own_config = false;  // No --config was given.
  std::string build;            // For the manifests.
  // Stop after kProfiledSteps, and print where they went. It also writes `trace`, if that is set.
  bool profile = false;
  Path trace;
  // If not empty, the run may take no further step, and this says why.
  std::string why_frozen;
  // Whether this process was asked to stop. One rank's word is enough.
  std::function<bool()> stop_requested = [] { return false; };
};

}  // namespace dalle2
