#include "dalle2/tracking/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

constexpr int kFewestCells = 5;
constexpr int kAmpleCells = 15;
constexpr int kMostCells = 40;
// A terminal echoes two Ctrl-Cs as "^C^C" after the bar. If that wrapped, the next redraw would be on another line.
constexpr int kFreeColumns = 4;

int TerminalWidth() {
  winsize size{};
  const bool is_known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return is_known ? size.ws_col : 80;
}

}  // namespace

std::string FormatProgressBar(const ProgressState& state, int width) {
  const std::string last_step = absl::StrCat(state.last_step);
  // Numbers are padded, so that the line stands still while they change.
  std::vector<std::string> parts = {
      absl::StrFormat("%*d/%s", static_cast<int>(last_step.size()), state.step, last_step),
      absl::StrFormat("loss %.4f", state.loss), absl::StrFormat("lr %.2e", state.lr),
      absl::StrFormat("%5.*f samples/s", state.samples_per_s < 999.5 ? 1 : 0, state.samples_per_s),
      absl::StrFormat("%5s left", FormatSeconds(state.seconds_left))};
  const auto room = [&] { return width - static_cast<int>(absl::StrJoin(parts, "  ").size()); };
  // The throughput goes first, then the learning rate, and then the loss.
  while (room() < 0 && parts.size() > 2) parts.erase(parts.end() - 2);

  constexpr int kFrame = 3;  // Two brackets and a space.
  const std::string waiting = absl::StrFormat("%2.0f%% waiting for data", 100 * state.data_wait_share);
  if (room() - std::ssize(waiting) - 2 >= kAmpleCells + kFrame) parts.insert(parts.end() - 1, waiting);

  std::string text = absl::StrJoin(parts, "  ");
  if (const int cells = std::min(room() - kFrame, kMostCells); cells >= kFewestCells) {
    const double share = static_cast<double>(state.step) / static_cast<double>(std::max<int64_t>(state.last_step, 1));
    const auto full = static_cast<int>(std::min(share, 1.0) * cells);
    text = absl::StrCat("[", std::string(full, '#'), std::string(cells - full, '-'), "] ", text);
  }
  return text.substr(0, std::max(width, 0));
}

bool ProgressBar::CanBeShown() {
  const char* kind = std::getenv("TERM");
  if (isatty(STDERR_FILENO) == 0 || (kind != nullptr && std::string_view(kind) == "dumb")) return false;
  // It fails if the terminal is not this process's controlling one, as under torchrun.
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  return foreground <= 0 || foreground == getpgrp();
}

ProgressBar::ProgressBar() { google::AddLogSink(this); }

ProgressBar::~ProgressBar() {
  google::RemoveLogSink(this);
  Draw("\n");
}

void ProgressBar::Set(const ProgressState& state, bool draw) {
  const std::scoped_lock lock(mutex_);
  state_ = state;
  if (draw) Draw("");
}

void ProgressBar::send(google::LogSeverity severity, const char* /*full_filename*/, const char* /*base_filename*/,
                       int /*line*/, const google::LogMessageTime& /*time*/, const char* /*message*/,
                       size_t /*message_len*/) {
  // After an error the process may exit at once, and the shell's prompt should get a line of its own.
  if (severity >= google::GLOG_ERROR) return;
  const std::scoped_lock lock(mutex_);
  Draw("");
}

void ProgressBar::Draw(const char* ending) {
  if (!state_ || !CanBeShown()) return;
  // One write, which another rank's log line cannot split.
  const std::string text =
      absl::StrCat("\r", FormatProgressBar(*state_, TerminalWidth() - kFreeColumns), "\x1b[K", ending);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace dalle2
