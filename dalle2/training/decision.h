// What the training loop does next. The decision is a pure function of values that are the same on all ranks, so all
// ranks take the same branch, and make the same collective calls.
#pragma once

#include <cstdint>

#include "dalle2/training/plan.h"

namespace dalle2 {

// What only some ranks may know. The ranks combine their votes before each step: a flag holds if any rank raises it.
struct Vote {
  // For Communicator::Vote, which takes the bitwise OR.
  uint32_t ToBits() const;
  static Vote FromBits(uint32_t bits);

  bool data_fault = false;     // The next batch could not be read, or a signal ended the wait for it.
  bool stop_signal = false;    // Such as SIGTERM.
  bool still_writing = false;  // A checkpoint is being written in the background.
  // checkpoint.every_seconds or validation.every_seconds has passed on this rank's clock.
  bool time_to_save = false;
  bool time_to_validate = false;
  bool folder_lost = false;   // The output folder has been deleted or replaced.
  bool many_skipped = false;  // The run may have skipped too many samples.
};

// Where the loop stands before a step.
struct LoopState {
  // A job always takes one step, so that a run advances however soon each job is signalled. A job that is already
  // stopping comes here only if its last loss was not finite, and goes on until it has a step that can be saved.
  bool CanStopBeforeStep() const { return step >= first_step && !stopping; }

  int64_t step = 0;         // The number of steps that the run has taken.
  int64_t first_step = 0;   // The first step of this job.
  int64_t last_step = 0;    // The last step of this job, which --max_steps may make earlier than the run's.
  bool stopping = false;    // A signal has come.
  bool save_due = false;    // A save is waiting for a step whose loss is finite.
  bool has_grid = false;    // The model can generate a grid of images.
  bool has_scores = false;  // FID or another metric is configured.
};

struct Decision {
  enum class Action { kStep, kSaveAndStop, kSaveAndFail, kAbandon };

  bool operator==(const Decision&) const = default;

  Action action = Action::kStep;
  bool commit_checkpoint = false;  // First of all, publish the background save, if there is one.
  // What follows a step. Reading the loss makes the host wait for the device, and the other three all need it.
  bool read_loss = false;
  bool log = false;
  bool validate = false;
  bool save = false;
};

Decision Decide(const Plan& plan, const LoopState& state, const Vote& vote);

}  // namespace dalle2
