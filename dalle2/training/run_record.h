// What a run leaves for people to read: its metrics, its events, and the tracker that follows them. All ranks call each
// method, and rank 0 writes. A full disk must not cost the run, so once it is open its faults are warnings.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/tracking/metrics_log.h"
#include "dalle2/tracking/tracker.h"
#include "dalle2/training/monitor.h"

namespace dalle2 {

class RunRecord {
 public:
  // `given` is `config` as the user wrote it.
  RunRecord(const Config& config, const Config& given, const Job& job, Path folder)
      : config_(config), given_(given), job_(job), folder_(std::move(folder)) {}

  // The run goes on after `step`. `run_id` is that of its checkpoint, if it has one. `last_config` is the config
  // after the run's last amendment, which a replay has yet to reach.
  absl::Status Open(const Config& last_config, int64_t step, int64_t last_step, const std::string& build,
                    const std::string& run_id, const PlateauMonitor& monitor);
  bool HasEvaluation(int64_t step) const;
  // Until then, the line of that step may be written anew.
  void StartTracker();

  void AddStep(int64_t step, Metrics metrics);
  // These two add to the step's line.
  void AddDigest(int64_t step, const std::string& digest);
  void AddEvaluation(int64_t step, const Metrics& metrics);
  void AddCaptions(int64_t step, const std::vector<std::string>& captions);
  // Brings the events up to date with the run's amendments. It logs the one at `step`, and withdraws any that a job
  // made and never saved, and that is no longer among them.
  void AddAmendments(int64_t step, const std::vector<Amendment>& amendments);
  // Which checkpoint train.init_from stood for. A replay needs the same.
  void AddInitialCheckpoint(const Path& checkpoint);
  // Also logs it.
  void AddRemark(int64_t step, const std::string& text);
  // Puts the job's into the report. The log already has them.
  void AddKernelWarnings(int64_t step);
  // Before a checkpoint. `skipped` is this rank's summary.
  void Sync(int64_t step, const std::string& skipped);

  struct End {
    std::string text;
    bool done = false;
    bool hurried = false;
    bool unevaluated = false;  // A signal has cut the last step's evaluation short.
  };
  // It needs no other rank.
  void Close(int64_t step, const End& end);
  // In place of Close, if the folder is no longer the run's.
  void Abandon();

  const std::string& run_id() const { return run_id_; }

 private:
  const Config& config_;
  const Config& given_;
  const Job& job_;
  Path folder_;
  std::string run_id_;
  std::optional<MetricsLog> log_;
  std::optional<Tracker> tracker_;
  std::vector<std::string> captions_;
  std::vector<std::string> skipped_;
};

}  // namespace dalle2
