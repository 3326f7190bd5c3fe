#include "dalle2/training/decision.h"

#include <array>

namespace dalle2 {
namespace {

constexpr std::array kFlags = {&Vote::data_fault,       &Vote::stop_signal, &Vote::still_writing, &Vote::time_to_save,
                               &Vote::time_to_validate, &Vote::folder_lost, &Vote::many_skipped};

}  // namespace

uint32_t Vote::ToBits() const {
  uint32_t bits = 0;
  for (size_t i = 0; i < kFlags.size(); ++i) {
    if (this->*kFlags[i]) bits |= 1U << i;
  }
  return bits;
}

Vote Vote::FromBits(uint32_t bits) {
  Vote vote;
  for (size_t i = 0; i < kFlags.size(); ++i) vote.*kFlags[i] = (bits & (1U << i)) != 0;
  return vote;
}

Decision Decide(const Plan& plan, const LoopState& state, const Vote& vote) {
  if (vote.folder_lost) return {.action = Decision::Action::kAbandon};
  if (vote.data_fault) return {.action = Decision::Action::kSaveAndFail};
  Decision decision = {.commit_checkpoint = !vote.still_writing};
  if (vote.stop_signal && state.CanStopBeforeStep()) {
    decision.action = Decision::Action::kSaveAndStop;
    return decision;
  }
  const int64_t step = state.step + 1;
  const bool last = step == state.last_step;
  const bool stopping = state.stopping || vote.stop_signal;
  const bool grid = state.has_grid && plan.SamplesGrid(step);
  const bool metrics = state.has_scores && plan.Scores(step);
  decision.validate = plan.Validates(step) || vote.time_to_validate;
  decision.log = plan.Logs(step) || last || decision.validate || grid || metrics;
  decision.save = plan.Saves(step) || last || stopping || state.save_due || vote.time_to_save;
  // The first step prints a line of progress, which shows that the job has started.
  decision.read_loss = decision.log || decision.save || step == state.first_step;
  return decision;
}

}  // namespace dalle2
