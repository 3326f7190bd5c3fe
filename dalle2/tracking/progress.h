// Measures a run's speed between logged steps, and prints the progress line.
#pragma once

#include <chrono>
#include <cstdint>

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

  Progress(int64_t step, int64_t last_step, int64_t batch) : step_(step), last_step_(last_step), batch_(batch) {}

  void AddDataWait(double seconds) { data_wait_s_ += seconds; }
  // Time that went into saving or evaluating does not count against the speed.
  void AddPause(double seconds) { pause_s_ += seconds; }

  // Call it once the device has finished `step`.
  Speed Measure(int64_t step);

  // Prints at most a line in two seconds, unless `always`.
  void Print(double loss, const Speed& speed, bool always);

 private:
  int64_t step_;
  int64_t last_step_;
  int64_t batch_;
  Stopwatch interval_;
  Stopwatch since_print_;
  double data_wait_s_ = 0;
  double pause_s_ = 0;
  double step_s_ = 0;  // A moving average.
  int64_t measurements_ = 0;
};

}  // namespace dalle2
