#include "dalle2/training/replay.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/digest.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/training/data_changes.h"
#include "dalle2/training/device_kind.h"
#include "dalle2/training/init_from.h"
#include "dalle2/training/monitor.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

using MakeTaskFn = std::function<absl::StatusOr<Task>(const Config&)>;

// The record differs from the replay. Like a checkpoint that fails its checksums, that is a loss of data.
template <typename... Parts>
absl::Status Differs(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// A value that is not finite is recorded as null.
absl::Status CompareNumber(const nlohmann::json& line, const char* key, double replayed) {
  if (!line.contains(key) || (std::isfinite(replayed) ? line[key] == replayed : line[key].is_null()))
    return absl::OkStatus();
  return Differs("metrics.jsonl has the ", key, " ", line[key].dump(), ", and the replay has ",
                 nlohmann::json(replayed).dump(), ".");
}

// It reads about 256 MiB at a time.
absl::Status CompareTensors(CheckpointReader& reader, const Pieces& state) {
  for (size_t begin = 0; begin < state.size();) {
    Pieces stored;
    for (int64_t elements = 0; begin + stored.size() < state.size() && elements < (1 << 26);) {
      Piece& piece = stored.emplace_back(state[begin + stored.size()]);
      piece.values = at::empty(piece.values.sizes());
      elements += piece.values.numel();
    }
    const absl::Status read = reader.ReadPieces(stored);
    RETURN_IF_ERROR(absl::IsInvalidArgument(read) ? Differs(read.message()) : read);
    for (const Piece& piece : stored) {
      const at::Tensor replayed = state[begin++].values.cpu();
      if (!at::equal(piece.values.view(at::kInt), replayed.view(at::kInt)))
        return Differs("the checkpoint's ", piece.name, " is not the replay's.");
    }
  }
  return absl::OkStatus();
}

Config WithoutEvaluations(Config config) {
  config.clear_evaluate();
  config.clear_stopping();
  config.clear_checkpoint();
  return config;
}

class Replayer {
 public:
  Replayer(const Stretch& stretch, const Job& job, const MakeTaskFn& make_task)
      : stretch_(stretch),
        job_(job),
        make_task_(make_task),
        history_(stretch.run),
        step_(stretch.begin),
        agreed_step_(stretch.begin) {}

  absl::StatusOr<ReplayResult> Run(const std::string& build) {
    absl::Status status = TakeAllSteps();
    if (status.ok()) return ReplayResult{true, agreed_step_, DescribeAgreement()};
    if (!differs_) return status;
    return ReplayResult{false, step_, DescribeDifference(status, build)};
  }

 private:
  absl::Status TakeAllSteps() {
    if (stretch_.record.checkpoints.contains(step_)) {
      const absl::StatusOr<Manifest> manifest = ReadManifest(history_.Folder(step_));
      RETURN_IF_ERROR(NoteDamageOfFirst(manifest.status()));
      saved_ = *manifest;
      if (saved_->step() != step_) return Note(Differs("its manifest is that of step ", saved_->step(), "."));
    }
    for (const auto& [first, config] : stretch_.configs) {
      const auto next = stretch_.configs.upper_bound(first);
      RETURN_IF_ERROR(TakeSteps(config, next == stretch_.configs.end() ? stretch_.end : next->first));
    }
    return absl::OkStatus();
  }

  // As a job of the trainer does, which resumes from `saved_` and saves at the step `last`.
  absl::Status TakeSteps(const Config& config, int64_t last) {
    ASSIGN_OR_RETURN(Task task, make_task_(WithoutEvaluations(config)));
    task.prepare_data = [](const DataConfig&, const Path&) { return absl::OkStatus(); };
    Phase phase = {.step = step_, .amendments = stretch_.amendments};
    ASSIGN_OR_RETURN(const TrainingData data, OpenData(task, phase));
    ASSIGN_OR_RETURN(PlateauMonitor monitor, ResumeMonitor(task, config, phase));
    ASSIGN_OR_RETURN(const std::unique_ptr<Stepper> stepper,
                     Stepper::Create(task, job_, data.encode, std::filesystem::temp_directory_path()));
    RETURN_IF_ERROR(LoadState(task, *stepper));
    if (step_ == stretch_.begin && saved_) RETURN_IF_ERROR(Note(CompareFirstDigests(*stepper)));

    const int64_t global_batch = config.train().global_batch_size();
    const int64_t sample_offset = phase.SampleOffset(global_batch);
    stepper->set_sample_offset(sample_offset);
    DataCursor cursor = saved_ ? CursorOfPhase(phase, saved_->cursor()) : DataCursor();
    ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, data.data->Open({.global_batch = global_batch,
                                                                            .threads = job_.data_threads,
                                                                            .batches_done = step_,
                                                                            .cursor = cursor,
                                                                            .sample_offset = sample_offset}));
    while (step_ < last) {
      ASSIGN_OR_RETURN(const Batch batch, source->Next());
      ++step_;
      const Stepper::Outcome outcome = stepper->Step(step_, batch.tensors, monitor.state().lr_scale());
      cursor = batch.cursor;
      RETURN_IF_ERROR(Note(CompareLine(outcome)));
      RETURN_IF_ERROR(Note(CompareRecordedDigest(*stepper)));
      RETURN_IF_ERROR(Note(CompareCheckpoint(*stepper)));
      if (stretch_.record.lines.contains(step_) || weights_step_ == step_) agreed_step_ = step_;
      ObserveRecordedMetric(monitor);
      LogProgress();
    }
    if (step_ == stretch_.end) return absl::OkStatus();

    // The next config goes on from a checkpoint in memory.
    Manifest& manifest = saved_.emplace();
    manifest.set_step(step_);
    *manifest.mutable_config() = task.config;
    *manifest.mutable_cursor() = cursor;
    *manifest.mutable_monitor() = monitor.state();
    phase.AddTo(manifest);
    for (const Piece& piece : stepper->ShareToSave())
      carried_[piece.name] = piece.values.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    return absl::OkStatus();
  }

  void LogProgress() {
    if (since_log_.Seconds() < 10) return;
    LOG(INFO) << "Replayed step " << step_ << " of " << stretch_.end << ".";
    since_log_ = Stopwatch();
  }

  absl::StatusOr<TrainingData> OpenData(const Task& task, Phase& phase) {
    // An imported checkpoint has no batch size.
    if (saved_ && !saved_->config().train().has_global_batch_size())
      saved_->mutable_config()->mutable_train()->set_global_batch_size(task.config.train().global_batch_size());
    absl::StatusOr<TrainingData> data = OpenDataOfPhase(task, *job_.group, {.folder = stretch_.run}, saved_, phase);
    RETURN_IF_ERROR(At(absl::StrCat("verify needs the data as it was at step ", step_ + 1), data.status()));
    if (saved_) RETURN_IF_ERROR(MergeFrozen(FrozenOf(*saved_), "the run was trained with", "verify has", data->frozen));
    return data;
  }

  absl::StatusOr<PlateauMonitor> ResumeMonitor(Task task, const Config& config, const Phase& phase) const {
    task.config = config;
    ASSIGN_OR_RETURN(PlateauMonitor monitor, PlateauMonitor::Create(task));
    if (saved_) monitor.Resume(saved_->monitor());
    // The job that resumed has evaluated this step, if a signal kept the one before from doing so.
    if (saved_ && saved_->monitor().metric() == monitor.state().metric()) ObserveRecordedMetric(monitor);
    if (phase.NewAmendment() != nullptr) monitor.ForgetGains();
    return monitor;
  }

  void ObserveRecordedMetric(PlateauMonitor& monitor) const {
    const auto line = stretch_.record.lines.find(step_);
    if (line == stretch_.record.lines.end() || !line->second.contains(monitor.state().metric())) return;
    const nlohmann::json& value = line->second[monitor.state().metric()];
    monitor.Observe(step_, value.is_number() ? value.get<double>() : NAN);
  }

  absl::Status LoadState(const Task& task, Stepper& stepper) {
    if (!saved_) return Initialize(task, stepper);
    const bool had_ema = saved_->config().ema().enabled();
    RETURN_IF_ERROR(stepper.Load([&](Pieces state) -> absl::Status {
      if (!had_ema) std::erase_if(state, [](const Piece& piece) { return piece.name.starts_with("ema/"); });
      if (step_ == stretch_.begin) {
        absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(history_.Folder(step_));
        return NoteDamageOfFirst(reader.ok() ? reader->ReadPieces(state) : reader.status());
      }
      for (const Piece& piece : state) piece.values.copy_(carried_.at(piece.name));
      carried_.clear();
      return absl::OkStatus();
    }));
    if (stepper.has_ema() && !had_ema) stepper.RestartEma();
    return absl::OkStatus();
  }

  absl::Status Initialize(const Task& task, Stepper& stepper) const {
    const Path base = task.config.train().init_from();
    if (base.empty()) {
      stepper.Initialize();
      return absl::OkStatus();
    }
    return stepper.Initialize(
        [&](const Pieces& weights) { return LoadWeights(*job_.group, task.config, task.network, base, weights); });
  }

  // Marks a comparison's failure as the result. Any other error, such as damaged data, remains an error.
  absl::Status Note(const absl::Status& status) {
    differs_ = absl::IsDataLoss(status);
    return status;
  }

  absl::Status NoteDamageOfFirst(const absl::Status& status) {
    if (status.ok() || Exists(history_.Folder(step_))) return Note(status);
    return BadInput("the run has just deleted ", history_.Folder(step_).string(), ". Give a later checkpoint.");
  }

  static absl::Status CompareDigest(std::string_view place, const std::string& recorded, const Stepper& stepper) {
    const std::string digest = DigestText(stepper.Digest());
    if (recorded == digest) return absl::OkStatus();
    return Differs(place, " has the digest ", recorded, ", and the weights have ", digest, ".");
  }

  absl::Status CompareFirstDigests(const Stepper& stepper) const {
    if (saved_->has_digest()) RETURN_IF_ERROR(CompareDigest("the manifest", DigestText(saved_->digest()), stepper));
    const auto recorded = stretch_.record.digests.find(step_);
    if (recorded == stretch_.record.digests.end()) return absl::OkStatus();
    return CompareDigest("events.jsonl", recorded->second, stepper);
  }

  absl::Status CompareLine(const Stepper::Outcome& outcome) {
    const auto found = stretch_.record.lines.find(step_);
    if (found == stretch_.record.lines.end()) return absl::OkStatus();
    const nlohmann::json& line = found->second;
    RETURN_IF_ERROR(CompareNumber(line, "loss", outcome.loss.item<double>()));
    RETURN_IF_ERROR(CompareNumber(line, "grad_norm", outcome.grad_norm.item<double>()));
    RETURN_IF_ERROR(CompareNumber(line, "lr", outcome.lr));
    if (line.contains("loss")) ++losses_;
    return absl::OkStatus();
  }

  absl::Status CompareRecordedDigest(const Stepper& stepper) {
    if (!stretch_.record.digests.contains(step_)) return absl::OkStatus();
    RETURN_IF_ERROR(CompareDigest("events.jsonl", stretch_.record.digests.at(step_), stepper));
    ++digests_;
    weights_step_ = step_;
    return absl::OkStatus();
  }

  absl::Status CompareCheckpoint(const Stepper& stepper) {
    if (!stretch_.record.checkpoints.contains(step_)) return absl::OkStatus();
    const Path folder = history_.Folder(step_);
    absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(folder);
    const absl::Status status = reader.ok() ? CompareTensors(*reader, stepper.ShareToSave()) : reader.status();
    // A live run prunes its checkpoints.
    if (!status.ok() && !Exists(folder)) return absl::OkStatus();
    RETURN_IF_ERROR(status);
    if (reader->manifest().has_digest())
      RETURN_IF_ERROR(CompareDigest("the manifest", DigestText(reader->manifest().digest()), stepper));
    ++checkpoints_;
    weights_step_ = step_;
    return absl::OkStatus();
  }

  std::string DescribeAgreement() const {
    std::string text = absl::StrFormat(
        "Steps %d to %d agree with the record, bit for bit. Compared: losses %d, digests %d, checkpoints %d.",
        stretch_.begin + 1, agreed_step_, losses_, digests_, checkpoints_);
    if (agreed_step_ < stretch_.end)
      absl::StrAppend(&text, " The run recorded nothing from step ", agreed_step_ + 1, " to ", stretch_.end, ".");
    if (weights_step_ < agreed_step_) {
      absl::StrAppend(&text, " It has no digest from step ", std::max(weights_step_, stretch_.begin) + 1, " to ",
                      agreed_step_, ", so only the losses and gradient norms vouch for those weights.");
    }
    return text;
  }

  std::string DescribeDifference(const absl::Status& status, const std::string& build) const {
    std::string text = absl::StrCat("The record and the replay part at step ", step_, ": ", status.message());
    if (step_ == stretch_.begin) return text;
    absl::StrAppend(&text, " The last step that agrees is ", agreed_step_, ".");
    // The checkpoint that the differing step led to says what computed that step.
    const auto next = stretch_.record.checkpoints.lower_bound(step_);
    const Manifest manifest = next == stretch_.record.checkpoints.end()
                                  ? NewestManifest(stretch_.run).value_or(std::nullopt).value_or(Manifest())
                                  : ReadManifest(history_.Folder(*next)).value_or(Manifest());
    if (const std::string device = DeviceModel(job_.device); manifest.has_device() && manifest.device() != device) {
      absl::StrAppend(&text, " The run computed on ", manifest.device(), ", and the replay on ", device,
                      ", which may round differently.");
    }
    if (manifest.has_build() && manifest.build() != build)
      absl::StrAppend(&text, " The run's build was ", manifest.build(), ", and this is ", build, ".");
    return text;
  }

  const Stretch& stretch_;
  const Job& job_;
  const MakeTaskFn& make_task_;
  const CheckpointHistory history_;

  int64_t step_;
  std::optional<Manifest> saved_;  // What the present config goes on from, unless that is the run's start.
  TensorMap carried_;              // Its tensors, if it is not a stored checkpoint.

  Stopwatch since_log_;
  bool differs_ = false;
  int64_t agreed_step_;       // The last step that was compared in any way.
  int64_t weights_step_ = 0;  // The last step whose weights were.
  int64_t losses_ = 0;
  int64_t digests_ = 0;
  int64_t checkpoints_ = 0;
};

}  // namespace

absl::StatusOr<ReplayResult> Replay(const Stretch& stretch, const Job& job, const std::string& build,
                                    const MakeTaskFn& make_task) {
  if (job.on_null_gpu) return BadInput("the null GPU computes no values, so it cannot verify a run.");
  return Replayer(stretch, job, make_task).Run(build);
}

}  // namespace dalle2
