#include "dalle2/training/trainer.h"

#include <cmath>
#include <iostream>

#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/digest.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/optim/adamw.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/checkpointer.h"
#include "dalle2/training/data_changes.h"
#include "dalle2/training/decision.h"
#include "dalle2/training/device_kind.h"
#include "dalle2/training/evaluations.h"
#include "dalle2/training/evaluator.h"
#include "dalle2/training/fine_tuning.h"
#include "dalle2/training/health.h"
#include "dalle2/training/initial_state.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/profile.h"
#include "dalle2/training/run_record.h"
#include "dalle2/training/skip_budget.h"
#include "dalle2/training/startup.h"
#include "dalle2/training/step_watch.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

bool HasPassed(const Stopwatch& clock, double seconds) { return seconds > 0 && clock.Seconds() >= seconds; }

class Trainer {
 public:
  // It trains one phase. `last_config` is that of the run's last phase.
  Trainer(const Task& task, const Config& last_config, const Job& job, const RunOptions& options,
          const TrainingData& training_data, Phase phase, Plan plan, PlateauMonitor monitor, Stepper& stepper,
          Claim& claim)
      : task_(task),
        last_config_(last_config),
        job_(job),
        group_(*job.group),
        options_(options),
        data_(*training_data.data),
        frozen_(training_data.frozen),
        phase_(std::move(phase)),
        claim_(claim),
        plan_(std::move(plan)),
        monitor_(std::move(monitor)),
        record_(task.config, task.given, job, options.folder),
        checkpoints_(group_, options.folder, claim),
        stepper_(stepper),
        skips_(stepper.data_group(), task.config.data().max_skipped_share()),
        evaluator_(task, job, training_data, stepper_, [this] { return stopping_ || options_.stop_requested(); }),
        evaluations_(task.config, group_, options.folder, plan_, evaluator_, monitor_, record_, checkpoints_) {}

  // Returns nothing if the job goes on with another phase.
  absl::StatusOr<std::optional<Ending>> Run() {
    ASSIGN_OR_RETURN(const InitialState initial, LoadState());
    if (initial.saved) saved_step_ = step_ = initial.saved->step();
    // The newest checkpoint was damaged, and an older one may be of an earlier phase.
    if (step_ != phase_.step) return std::nullopt;
    SetFaultStep(step_);
    const absl::StatusOr<Ending> ending = TakeSteps(initial);
    if (!CheckFolder().ok()) {
      SetFaultFolder("");
      record_.Abandon();
      return ending;
    }
    if (watch_) watch_->RecordCosts();
    const bool goes_on =
        ending.ok() && !stopping_ && step_ == EndOfPhase() && step_ != options_.max_steps && !options_.profile;
    const bool done = ending.ok() && *ending == Ending::kDone && !goes_on;
    std::string text = done ? "Done." : "Stopped at --max_steps.";
    if (goes_on) text = "Saved before an amendment.";
    if (stopping_) text = "Stopped by a signal.";
    record_.Close(step_, {ending.ok() ? text : absl::StrCat("Failed: ", ending.status().message()), done,
                          stopping_ || !ending.ok(), !evaluation_.status.ok()});
    if (goes_on) return std::nullopt;
    return ending;
  }

 private:
  absl::StatusOr<Ending> TakeSteps(const InitialState& initial) {
    if (initial.saved) RETURN_IF_ERROR(Resume(*initial.saved));
    first_step_ = step_ + 1;
    stop_at_ = std::min(plan_.last_step(), EndOfPhase());
    if (options_.max_steps > 0) stop_at_ = std::min(stop_at_, options_.max_steps);
    if (options_.profile) stop_at_ = std::min(stop_at_, step_ + kProfiledSteps);
    // A job that is refused must record nothing.
    const bool would_train = phase_.NewAmendment() != nullptr ? step_ < stop_at_ : HasStepsLeft();
    if (would_train && !options_.why_frozen.empty()) return AllReduceStatus(group_, BadInput(options_.why_frozen));
    RETURN_IF_ERROR(Start(initial));
    if (options_.profile && group_.rank() == 0) timeline_.emplace(job_.device);
    LOG_IF(INFO, !HasStepsLeft()) << "No step is left to take. " << WhyNoStepIsLeft();
    if (HasStepsLeft()) RETURN_IF_ERROR(evaluator_.PreparePrompts());
    progress_.emplace(step_, plan_.last_step(), task_.config.train().global_batch_size(), group_.rank() == 0);
    health_.emplace(task_.config, job_, stepper_,
                    HealthChecks::Saves{.commit = [this] { CommitSaves(); }, .go_back = [this] { return GoBack(); }});
    watch_.emplace(task_.config, job_, options_.folder, stepper_.data_group().size(), stepper_.share());
    while (step_ < stop_at_) {
      // After a signal or early stopping, exit once the current step is saved. A step whose loss is not finite is not
      // saved, so that may take more steps.
      if (EndsEarly() && saved_step_ == step_) break;
      if (health_->IsDue(step_)) RETURN_IF_ERROR(CheckDevicesBetweenSteps());
      RETURN_IF_ERROR(Iterate());
    }
    progress_->Finish();
    if (saved_step_ != step_) return Diverged("the last step's loss is not finite");
    // A signal during the last step must keep a recipe from starting its next stage.
    if (AnyRank(group_, options_.stop_requested())) stopping_ = true;
    return Finish();
  }

  absl::Status CheckFolder() const { return claim_.lock ? claim_.lock->Check() : absl::OkStatus(); }

  int64_t EndOfPhase() const { return phase_.NextAmendment() == nullptr ? INT64_MAX : phase_.NextAmendment()->step(); }

  bool HasStepsLeft() const { return step_ < stop_at_ && !monitor_.out_of_patience(); }

  std::string WhyNoStepIsLeft() const {
    if (step_ >= plan_.last_step()) {
      return absl::StrCat("The run is at step ", step_, ", and is planned to end at step ", plan_.last_step(),
                          ". To train it further, raise ",
                          task_.config.train().has_steps() ? "train.steps" : "train.epochs",
                          ", which counts from its first step.");
    }
    return monitor_.out_of_patience()
               ? "The run has stopped early. A higher stopping.patience lets it go on."
               : absl::StrCat("The run is at step ", step_, ", and --max_steps counts from its first step.");
  }

  bool EndsEarly() const { return stopping_ || monitor_.out_of_patience(); }

  // One turn of the loop: read a batch, vote, decide, and do what was decided.
  absl::Status Iterate() {
    if (timeline_) timeline_->SetRecording(true);
    std::optional<TimeSpan> span(std::in_place, "step");
    const LoopState state = CurrentState();
    const Vote vote = ReadBatchAndVote(state);
    const Decision decision = Decide(plan_, state, vote);

    if (decision.action == Decision::Action::kAbandon) return AllReduceStatus(group_, CheckFolder());
    if (decision.action == Decision::Action::kSaveAndFail)
      return SaveAndFail(AllReduceStatus(group_, next_batch_ ? next_batch_->status() : absl::OkStatus()));
    if (decision.commit_checkpoint) RETURN_IF_ERROR(checkpoints_.Commit());
    if (vote.stop_signal) stopping_ = true;
    if (decision.action == Decision::Action::kSaveAndStop) return SaveIfFinite();

    if (vote.many_skipped) {
      const absl::Status fault = AllReduceStatus(group_, data_.CheckSkipped(skips_.Total((*next_batch_)->skips)));
      if (!fault.ok()) return SaveAndFail(fault);
    }

    if (step_ < first_step_) RETURN_IF_ERROR(CheckDevicesBeforeFirstStep(next_batch_->value()));
    TakeStep(next_batch_->value());
    next_batch_.reset();
    span.reset();
    if (timeline_) timeline_->SetRecording(false);

    save_due_ = decision.save;
    if (plan_.Digests(step_)) RecordDigest();
    if (!decision.read_loss) return absl::OkStatus();
    RETURN_IF_ERROR(ReadLossAndLog(decision.log));
    const Stopwatch pause;
    // An evaluation may make a save due, by finding the best model so far or by ending the run.
    if (const absl::Status fault = EvaluateIfDue(decision.validate); !fault.ok()) return SaveAndFail(fault);
    // A save that falls on a step whose loss is not finite stays due.
    if ((save_due_ || stopping_) && *loss_is_finite_)
      RETURN_IF_ERROR(Save(/*is_last=*/step_ == stop_at_ || EndsEarly()));
    progress_->AddPause(pause.Seconds());
    watch_->AddPause(pause.Seconds());
    return absl::OkStatus();
  }

  LoopState CurrentState() const {
    return {.step = step_,
            .first_step = first_step_,
            .last_step = stop_at_,
            .stopping = stopping_,
            .save_due = save_due_,
            .has_grid = evaluator_.has_grid(),
            .has_scores = evaluations_.has_scores()};
  }

  // The vote is the OR of all ranks' flags, such as a stop signal or a data error, so that all ranks make the same
  // decision. It is the only collective call on the host in an ordinary step.
  Vote ReadBatchAndVote(const LoopState& state) {
    const Stopwatch waiting;
    const ValidationConfig& validation = task_.config.validation();
    Vote own = {.stop_signal = options_.stop_requested()};
    // A rank that is about to stop does not wait for the loader.
    const bool stops = own.stop_signal && state.CanStopBeforeStep();
    if (!next_batch_ && !stops) next_batch_ = Timed("data", [&] { return source_->Next(); });
    watch_->AddDataWait(waiting.Seconds());
    own.data_fault = next_batch_ && !next_batch_->ok();
    own.many_skipped = next_batch_ && next_batch_->ok() && skips_.MayBeSpent((*next_batch_)->skips);
    own.folder_lost = !CheckFolder().ok();
    own.still_writing = checkpoints_.IsWriting();
    own.time_to_save = HasPassed(checkpoints_.since_save(), task_.config.checkpoint().every_seconds());
    own.time_to_validate =
        validation.samples() > 0 && HasPassed(evaluations_.since_validation(), validation.every_seconds());
    const uint32_t bits = Timed("communication", [&] { return group_.Vote(own.ToBits()); });
    progress_->AddDataWait(waiting.Seconds());
    return Vote::FromBits(bits);
  }

  void TakeStep(const Batch& batch) {
    ++step_;
    if (step_ == 1 && group_.rank() == 0 && task_.warn_about_first_batch) task_.warn_about_first_batch(batch.tensors);
    watch_->Step(step_, [&] { outcome_ = stepper_.Step(step_, batch.tensors, monitor_.state().lr_scale()); });
    cursor_ = batch.cursor;
    skips_.Add(batch.skips);
    evaluation_ = {};
    loss_is_finite_.reset();
    digest_.reset();
    gradient_wait_s_ += outcome_.gradient_wait_s;
    progress_->Advance(step_);
  }

  absl::Status SaveIfFinite() {
    if (!loss_is_finite_) RETURN_IF_ERROR(ReadLossAndLog(/*logs=*/false));
    return *loss_is_finite_ && saved_step_ != step_ ? Save(/*is_last=*/true) : absl::OkStatus();
  }

  absl::Status PrintProfile() {
    std::cout << DescribeProfile(task_, job_, *timeline_) << std::flush;
    return options_.trace.empty() ? absl::OkStatus() : At("--trace", WriteTrace(options_.trace, *timeline_));
  }

  absl::Status CheckDevicesBetweenSteps() {
    const Stopwatch pause;
    absl::Status status = health_->Check(step_);
    progress_->AddPause(pause.Seconds());
    return status;
  }

  absl::Status CheckDevicesBeforeFirstStep(const Batch& batch) {
    // The profile is of the steps alone.
    if (timeline_) timeline_->SetRecording(false);
    health_->FixMicroBatch(batch.tensors);
    absl::Status status = CheckDevicesBetweenSteps();
    if (timeline_) timeline_->SetRecording(true);
    return status;
  }

  // These two do what HealthChecks::Saves says.
  void CommitSaves() {
    const absl::Status saved = checkpoints_.Close(/*wait_for_upload=*/false);
    LOG_IF(WARNING, !saved.ok() && group_.rank() == 0) << saved.message();
  }

  absl::StatusOr<int64_t> GoBack() {
    CommitSaves();
    ASSIGN_OR_RETURN(const InitialState initial, LoadState());
    if (!initial.saved) return 0;
    saved_step_ = initial.saved->step();
    return saved_step_;
  }

  // Records the digest of this step's weights, unless that has been done.
  uint64_t RecordDigest() {
    if (digest_) return *digest_;
    digest_ = stepper_.Digest();
    record_.AddDigest(step_, DigestText(*digest_));
    return *digest_;
  }

  // Saves the steps that were taken, and returns `fault`, which all ranks have. If a signal caused it, the loop ends
  // as after any signal.
  absl::Status SaveAndFail(const absl::Status& fault) {
    if (step_ > saved_step_) RETURN_IF_ERROR(SaveIfFinite());
    if (step_ > saved_step_) return Diverged(absl::StrCat(fault.message(), " The last step's loss is not finite"));
    if (absl::IsCancelled(fault)) {
      stopping_ = true;
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(checkpoints_.Close(/*wait_for_upload=*/false));
    return fault;
  }

  // A job that has just started gives the loader a little time, so that a run advances however soon it is signalled.
  bool GivesUpOnData(double seconds_waited) const {
    return options_.stop_requested() && seconds_waited > (CurrentState().CanStopBeforeStep() ? 0 : 5);
  }

  absl::StatusOr<InitialState> LoadState() { return LoadInitialState(group_, task_, options_.folder, stepper_); }

  absl::Status Resume(const Manifest& saved) {
    cursor_ = CursorOfPhase(phase_, saved.cursor());
    // Older checkpoints do not have these counts.
    skips_.Resume({cursor_.has_read() ? cursor_.read() : plan_.Samples(step_), cursor_.skipped()});
    monitor_.Resume(saved.monitor());
    RETURN_IF_ERROR(AllReduceStatus(
        group_, MergeFrozen(FrozenOf(saved), "the checkpoint was trained with", "the run now has", frozen_)));
    LOG(INFO) << "Resuming from " << checkpoints_.history().Folder(step_).string() << ".";
    if (group_.rank() == 0) WarnIfBitsWillDiffer(saved.config(), task_.config);
    return absl::OkStatus();
  }

  absl::Status Start(const InitialState& initial) {
    const std::optional<Manifest>& saved = initial.saved;
    stepper_.set_sample_offset(plan_.Samples(0));
    absl::StatusOr<std::unique_ptr<Source>> source =
        data_.Open({.global_batch = task_.config.train().global_batch_size(),
                    .slots = stepper_.share().Slots(),
                    .threads = job_.data_threads,
                    .give_up = [this](double seconds) { return GivesUpOnData(seconds); },
                    .amended = options_.amend,
                    .batches_done = step_,
                    .cursor = cursor_,
                    .sample_offset = plan_.Samples(0)});
    RETURN_IF_ERROR(AllReduceStatus(group_, source.status()));
    source_ = *std::move(source);
    RETURN_IF_ERROR(
        record_.Open(last_config_, step_, plan_.last_step(), options_.build, saved ? saved->run_id() : "", monitor_));
    record_.AddKernelWarnings(step_);
    if (!initial.base.empty()) {
      record_.AddInitialCheckpoint(initial.base);
      if (group_.rank() == 0) WarnIfEncodersDiffer(initial.base, frozen_);
    }
    RETURN_IF_ERROR(OnRankZero(group_, [this] { return WriteAmendments(options_.folder, phase_.amendments); }));
    record_.AddAmendments(step_, phase_.amendments);
    // A signal or a fault may have cut short the evaluation of the step that was saved.
    if (step_ > 0 && (!record_.HasEvaluation(step_) || saved->unevaluated()))
      RETURN_IF_ERROR(EvaluateIfDue(plan_.Validates(step_)));
    if (phase_.NewAmendment() != nullptr) {
      monitor_.ForgetGains();
      LOG(INFO) << "The learning rate of step " << step_ + 1 << " is "
                << LearningRate(task_.config.optimizer(), step_ + 1) * monitor_.state().lr_scale() << ".";
    }
    record_.StartTracker();
    if (saved) checkpoints_.Resumed(step_);
    return absl::OkStatus();
  }

  // Reads the step's loss from the device, and prints the progress. It fails if the run has diverged.
  absl::Status ReadLossAndLog(bool logs) {
    const at::Tensor values = at::stack({outcome_.loss, outcome_.grad_norm, outcome_.skipped_in_a_row}).cpu();
    const auto loss = values[0].item<double>();
    const auto skipped = values[2].item<int64_t>();
    const Progress::Speed speed = progress_->Measure(step_);
    progress_->Print(loss, outcome_.lr, speed, /*always=*/step_ == first_step_ || step_ == stop_at_);
    if (logs) {
      Metrics metrics = {{"samples", plan_.Samples(step_)},
                         {"loss", loss},
                         {"lr", outcome_.lr},
                         {"grad_norm", values[1].item<double>()},
                         {"samples_per_s", speed.samples_per_s},
                         {"data_wait_s", speed.data_wait_s},
                         {"gradient_wait_s", gradient_wait_s_}};
      if (job_.device.is_cuda()) metrics.emplace_back("peak_device_mib", PeakReservedBytes(job_.device) >> 20);
      if (task_.describe_step) std::ranges::copy(task_.describe_step(step_), std::back_inserter(metrics));
      record_.AddStep(step_, metrics);
    }
    gradient_wait_s_ = 0;
    if (skipped >= task_.config.train().max_skipped_steps()) {
      return Diverged(absl::StrCat("the loss or the gradients were not finite in the last ", skipped, " steps"));
    }
    // fp16 finds its loss scale by overflowing now and then.
    const bool routine = job_.precision == at::kHalf && std::isfinite(loss);
    if (skipped > 0 && group_.rank() == 0 && !routine) {
      LOG(WARNING) << "step " << step_ << " was skipped: its loss or its gradients are not finite.";
    }
    loss_is_finite_ = std::isfinite(loss);
    return absl::OkStatus();
  }

  absl::Status Diverged(const std::string& what) {
    RETURN_IF_ERROR(health_->Check(step_));
    RETURN_IF_ERROR(checkpoints_.Close(/*wait_for_upload=*/false));
    const int64_t intact = checkpoints_.saved_step();
    return AllReduceStatus(group_,
                           Failure(what, ", so step ", step_, " is not saved. ",
                                   intact > 0 ? absl::StrCat("The checkpoint of step ", intact, " is intact. ") : "",
                                   "Try a lower optimizer.lr or more optimizer.warmup_steps, or check the data."));
  }

  // A signal that cuts the evaluation short is no error.
  absl::Status EvaluateIfDue(bool validates) {
    evaluation_ = evaluations_.RunIfDue(step_, validates, /*is_saved=*/step_ == saved_step_);
    if (evaluation_.wants_save) save_due_ = true;
    if (!absl::IsCancelled(evaluation_.status)) return evaluation_.status;
    stopping_ = true;
    return absl::OkStatus();
  }

  // All ranks call it, since it adds up their skipped samples.
  Manifest MakeManifest(uint64_t digest) {
    Manifest manifest;
    manifest.set_digest(digest);
    manifest.set_device(DeviceModels(job_));
    manifest.mutable_frozen()->Assign(frozen_.begin(), frozen_.end());
    manifest.set_build(options_.build);
    manifest.set_step(step_);
    manifest.set_run_id(record_.run_id());
    evaluation_.AddTo(manifest);
    *manifest.mutable_monitor() = monitor_.state();
    *manifest.mutable_config() = task_.config;
    *manifest.mutable_cursor() = cursor_;
    const SkipCount skips = skips_.Total();
    manifest.mutable_cursor()->set_read(skips.read);
    manifest.mutable_cursor()->set_skipped(skips.skipped);
    phase_.AddTo(manifest);
    return manifest;
  }

  absl::Status Save(bool is_last) {
    RETURN_IF_ERROR(AllReduceStatus(group_, CheckFolder()));
    RETURN_IF_ERROR(health_->Check(step_));
    const uint64_t digest = RecordDigest();
    record_.Sync(step_, data_.SkippedSummary());
    Manifest manifest = MakeManifest(digest);
    saved_step_ = step_;
    save_due_ = false;
    // A background save first copies the state. The last save blocks instead, since no step follows it. So does the
    // save of state that is offloaded to disk, whose copy may not fit in RAM.
    return checkpoints_.Save(std::move(manifest), stepper_.ShareToSave(),
                             /*in_background=*/!is_last && !stepper_.on_disk());
  }

  absl::StatusOr<Ending> Finish() {
    health_->LogCost();
    if (const std::string skipped = data_.SkippedSummary(); !skipped.empty())
      LOG(WARNING) << "Skipped " << skipped << ".";
    if (timeline_) timeline_->SetRecording(false);
    const absl::Status saved = checkpoints_.Close(/*wait_for_upload=*/!stopping_);
    // The profile is whole even if the last step could not be saved.
    const absl::Status printed =
        options_.profile ? OnRankZero(group_, [this] { return PrintProfile(); }) : absl::OkStatus();
    RETURN_IF_ERROR(saved);
    RETURN_IF_ERROR(printed);
    if (!stopping_)
      return step_ < plan_.last_step() && !monitor_.out_of_patience() ? Ending::kAtMaxSteps : Ending::kDone;
    LOG(INFO) << "Stopped by a signal at step " << step_ << ". The same command resumes.";
    return Ending::kInterrupted;
  }

  const Task& task_;
  const Config& last_config_;
  const Job& job_;
  Communicator& group_;
  const RunOptions& options_;
  const Dataset& data_;
  std::vector<FrozenModel> frozen_;
  const Phase phase_;
  const Claim& claim_;
  const Plan plan_;
  PlateauMonitor monitor_;
  RunRecord record_;
  Checkpointer checkpoints_;
  Stepper& stepper_;
  SkipBudget skips_;
  Evaluator evaluator_;
  Evaluations evaluations_;
  std::unique_ptr<Source> source_;
  std::optional<absl::StatusOr<Batch>> next_batch_;  // If it has been read, and its step not yet taken.
  std::optional<Timeline> timeline_;
  std::optional<Progress> progress_;
  std::optional<HealthChecks> health_;
  std::optional<StepWatch> watch_;

  int64_t first_step_ = 0;  // The first step since this process started or resumed.
  int64_t stop_at_ = 0;
  int64_t step_ = 0;
  Stepper::Outcome outcome_;            // Of this step.
  std::optional<bool> loss_is_finite_;  // Once the host has read it.
  std::optional<uint64_t> digest_;      // Once it is recorded.
  int64_t saved_step_ = 0;              // The latest step that is saved, or being saved.
  Evaluations::Result evaluation_;      // Of this step.
  double gradient_wait_s_ = 0;
  DataCursor cursor_;
  bool save_due_ = false;
  bool stopping_ = false;
};

absl::StatusOr<std::optional<Ending>> TrainPhase(Task& task, const Config& last_config, const Job& job,
                                                 const RunOptions& options, Claim& claim) {
  Communicator& group = *job.group;
  Phase phase;
  ASSIGN_OR_RETURN(const TrainingData training_data, BeginPhase(last_config, group, options, task, phase));
  ASSIGN_OR_RETURN(Plan plan, MakePlan(group, task.config, phase, *training_data.data));
  LOG(INFO) << "Training " << DescribeTrainedParameters(task.config, task.network) << " for "
            << WithCommas(plan.last_step()) << " steps of " << task.config.train().global_batch_size()
            << " samples, in " << options.folder.string() << ".";
  ASSIGN_OR_RETURN(const std::unique_ptr<Stepper> stepper,
                   Stepper::Create(task, job, training_data.encode, options.folder));
  ASSIGN_OR_RETURN(const std::optional<Rehearsal> rehearsal, Rehearsal::OfThisRank(job));
  if (rehearsal) stepper->Rehearse(*rehearsal);
  if (group.rank() == 0) {
    WarnIfItCannotLearn(task.config, plan.last_step());
    const int64_t batch = task.config.train().global_batch_size();
    for (const std::string& note : training_data.data->DescribeOrder(batch, stepper->share().Slots()))
      LOG(INFO) << note;
  }
  ASSIGN_OR_RETURN(PlateauMonitor monitor, PlateauMonitor::Create(task));
  return Trainer(task, last_config, job, options, training_data, std::move(phase), std::move(plan), std::move(monitor),
                 *stepper, claim)
      .Run();
}

}  // namespace

absl::StatusOr<Ending> Train(Task task, const Job& job, const RunOptions& options) {
  Communicator& group = *job.group;
  const std::string first_build = group.AllGather(options.build)[0];
  absl::Status same_build;
  if (options.build != first_build) {
    same_build = BadInput("it runs ", options.build, ", and rank 0 runs ", first_build,
                          ". Use the same container image or package on all nodes.");
  }
  // The rank's name is put before each such message.
  RETURN_IF_ERROR(AllReduceStatus(group, same_build));
  RETURN_IF_ERROR(AllReduceStatus(group, CheckWatchdog(task.config)));
  Claim claim;
  Config last_config = task.config;
  RETURN_IF_ERROR(ClaimFolder(job, options, last_config, claim));
  SetFaultFolder(options.folder);
  for (;; task = task.remake(job.device)) {
    ASSIGN_OR_RETURN(const std::optional<Ending> ending, TrainPhase(task, last_config, job, options, claim));
    if (ending) return *ending;
  }
}

}  // namespace dalle2
