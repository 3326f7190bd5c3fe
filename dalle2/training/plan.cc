#include "dalle2/training/plan.h"

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kUsualCadence = 1000;

bool Every(int64_t step, int64_t steps) { return steps > 0 && step % steps == 0; }

}  // namespace

absl::Status CheckTrainConfig(const Config& config) {
  const TrainConfig& train = config.train();
  if (!train.has_global_batch_size() && !train.has_batch_size_per_rank()) {
    return BadInput("train.global_batch_size is not set. Give the samples of one step, over all ranks.");
  }
  if (!train.has_steps() && !train.has_epochs())
    return BadInput("the run has no length. Set train.steps or train.epochs.");
  if (config.checkpoint().has_mirror_url() && !config.checkpoint().mirror_url().starts_with("s3://"))
    return BadInput("checkpoint.mirror_url must be s3://BUCKET/FOLDER.");
  const OptimizerConfig& optimizer = config.optimizer();
  if (optimizer.min_lr() > 0 && optimizer.cosine_decay_steps() == 0 && optimizer.half_life_steps() == 0) {
    return BadInput(
        "optimizer.min_lr needs optimizer.cosine_decay_steps or half_life_steps. For a constant rate, also "
        "give optimizer.min_lr=0.");
  }
  if (optimizer.min_lr() > optimizer.lr()) {
    return BadInput("optimizer.min_lr, ", optimizer.min_lr(), ", is where the rate's decay ends, and must be at most ",
                    "optimizer.lr, ", optimizer.lr(), ". Lower both.");
  }
  return absl::OkStatus();
}

void WarnIfItCannotLearn(const Config& config, int64_t last_step) {
  const OptimizerConfig& optimizer = config.optimizer();
  const int64_t decay_steps = optimizer.cosine_decay_steps();
  LOG_IF(WARNING, optimizer.lr() == 0) << "optimizer.lr is 0, so the run cannot learn.";
  LOG_IF(WARNING, optimizer.lr() > 0 && optimizer.min_lr() == 0 && decay_steps > 0 && last_step > decay_steps)
      << "the learning rate is 0 after step " << decay_steps
      << ", which is optimizer.cosine_decay_steps, so the run learns nothing from there to step " << last_step
      << ". Raise that key, with --amend if the run has begun.";
  LOG_IF(WARNING, optimizer.lr() > 0 && optimizer.half_life_steps() > 0 && optimizer.min_lr() == 0 &&
                      static_cast<double>(last_step) > 30 * optimizer.half_life_steps())
      << "optimizer.half_life_steps halves the learning rate over 30 times before step " << last_step
      << ", so the end of the run learns nothing.";
}

bool NeedsSampleCount(const TrainConfig& train) { return !train.has_steps() && !train.has_epoch_samples(); }

Plan::Plan(const Config& config, int64_t train_samples, int64_t sample_offset)
    : config_(config), sample_offset_(sample_offset), epoch_samples_(0), last_step_(config.train().steps()) {
  const TrainConfig& train = config.train();
  if (train.has_steps()) return;
  epoch_samples_ = train.has_epoch_samples() ? train.epoch_samples() : train_samples;
  const int64_t samples = std::max<int64_t>(epoch_samples_ * train.epochs() - sample_offset, 0);
  last_step_ = (samples + train.global_batch_size() - 1) / train.global_batch_size();
}

bool Plan::Passes(int64_t step, int64_t samples) const {
  return samples > 0 && Samples(step) / samples > Samples(step - 1) / samples;
}

bool Plan::Digests(int64_t step) const { return Every(step, config_.health().digest_every_steps()); }

bool Plan::Saves(int64_t step) const {
  const CheckpointConfig& checkpoint = config_.checkpoint();
  if (Every(step, checkpoint.keep_every_steps())) return true;
  if (!checkpoint.has_every_steps() && !checkpoint.has_every_samples() && !checkpoint.has_every_seconds())
    return Every(step, kUsualCadence);
  return Every(step, checkpoint.every_steps()) || Passes(step, checkpoint.every_samples());
}

bool Plan::Evaluates(int64_t step, bool has_cadence, int64_t every_steps) const {
  if (step == last_step_) return true;
  if (has_cadence) return Every(step, every_steps);
  // A small data set's epochs are short, and drawing after each would take longer than training.
  constexpr int64_t kFewestSteps = 100;
  const int64_t fewest_samples = kFewestSteps * config_.train().global_batch_size();
  if (epoch_samples_ == 0) return Every(step, kUsualCadence);
  return Passes(step, (fewest_samples + epoch_samples_ - 1) / epoch_samples_ * epoch_samples_);
}

bool Plan::Validates(int64_t step) const {
  const ValidationConfig& validation = config_.validation();
  return validation.samples() > 0 && Evaluates(step, validation.has_every_steps(), validation.every_steps());
}

bool Plan::Scores(int64_t step) const {
  const EvaluateConfig& evaluate = config_.evaluate();
  const ValidationConfig& validation = config_.validation();
  return evaluate.has_every_steps() ? Evaluates(step, true, evaluate.every_steps())
                                    : Evaluates(step, validation.has_every_steps(), validation.every_steps());
}

bool Plan::SamplesGrid(int64_t step) const {
  const GridConfig& grid = config_.grid();
  const bool has_images = grid.pictures() > 0 || !grid.prompts().empty();
  return has_images && Evaluates(step, grid.has_every_steps(), grid.every_steps());
}

}  // namespace dalle2
