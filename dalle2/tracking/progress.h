// Measures a run's speed between logged steps, and shows its progress: as a bar on a terminal, and otherwise as lines.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "dalle2/tracking/progress_bar.h"

namespace dalle2 {

class Stopwatch {
 public:
  double Seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Progress {
 public:
  // Since the last measurement.
  struct Speed {
    double samples_per_s;
    double data_wait_s;
    double seconds;
  };

  // Only one rank of a job `shows` its progress.
  Progress(int64_t step, int64_t last_step, int64_t batch, bool shows)
      : step_(step), last_step_(last_step), batch_(batch), shows_(shows) {}

  void AddDataWait(double seconds) { data_wait_s_ += seconds; }
  // Time that went into saving or evaluating does not count against the speed.
  void AddPause(double seconds) { pause_s_ += seconds; }

  // Call it once the device has finished `step`.
  Speed Measure(int64_t step);

  // Redraws the bar at most ten times a second, or logs at most a line in two seconds, unless `always`.
  void Print(double loss, double lr, const Speed& speed, bool always);
  // Moves the bar on to a step whose loss the host does not read.
  void Advance(int64_t step);
  // Leaves the bar as it stands, so that any other output may follow. So does the destructor.
  void Finish() { bar_.reset(); }

 private:
  void SetShownStep(int64_t step);
  void UpdateBar(bool always);

  int64_t step_;
  int64_t last_step_;
  int64_t batch_;
  bool shows_;
  Stopwatch interval_;
  Stopwatch since_print_;
  double data_wait_s_ = 0;
  double pause_s_ = 0;
  double step_s_ = 0;  // A moving average.
  int64_t measurements_ = 0;
  ProgressState shown_;
  std::optional<ProgressBar> bar_;
};

}  // namespace dalle2
