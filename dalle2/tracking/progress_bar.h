// The last line of a terminal, which is redrawn in place while the log scrolls above it.
//
// On a terminal each log line, of any rank, first erases the line that the cursor is on (base/logging.cc). The bar is a
// glog sink, so it is drawn again after each log line of its own process.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "dalle2/base/logging.h"

namespace dalle2 {

struct ProgressState {
  int64_t step = 0;
  int64_t last_step = 0;
  double loss = 0;
  double lr = 0;
  double samples_per_s = 0;
  double data_wait_share = 0;
  double seconds_left = 0;
};

// At most `width` characters. Where they do not all fit, the least important parts are left out.
std::string FormatProgressBar(const ProgressState& state, int width);

class ProgressBar : private google::LogSink {
 public:
  // Whether standard error is a terminal that can erase a line, and this job is not in its background.
  static bool CanBeShown();

  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  // Leaves the last state on the screen, and the cursor on a new line.
  ~ProgressBar() override;

  // Unless `draw`, the state shows with the next log line or at the end.
  void Set(const ProgressState& state, bool draw);

 private:
  void send(google::LogSeverity severity, const char* full_filename, const char* base_filename, int line,
            const google::LogMessageTime& time, const char* message, size_t message_len) override;
  void Draw(const char* ending);

  std::mutex mutex_;
  std::optional<ProgressState> state_;
};

}  // namespace dalle2
