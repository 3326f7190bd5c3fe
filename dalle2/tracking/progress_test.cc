#include "dalle2/tracking/progress.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <functional>

#include "gmock/gmock.h"

namespace dalle2 {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;

// Runs `work` in a process whose standard error is `stream`, and returns what arrives at `other_end`.
std::string Capture(int stream, int other_end, const char* terminal, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    dup2(stream, STDERR_FILENO);
    setenv("TERM", terminal, 1);
    if (!google::IsGoogleLoggingInitialized()) InitLogging("test");
    work();
    _exit(0);
  }
  close(stream);
  std::string bytes;
  std::array<char, 4096> block{};
  for (ssize_t size = 0; (size = read(other_end, block.data(), block.size())) > 0;) bytes.append(block.data(), size);
  close(other_end);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  return bytes;
}

std::string OnTerminal(uint16_t columns, const std::function<void()>& work, const char* kind = "xterm") {
  const int screen = posix_openpt(O_RDWR | O_NOCTTY);
  CHECK(screen >= 0 && grantpt(screen) == 0 && unlockpt(screen) == 0);
  const winsize size = {.ws_row = 24, .ws_col = columns};
  CHECK_EQ(ioctl(screen, TIOCSWINSZ, &size), 0);
  return Capture(open(ptsname(screen), O_WRONLY | O_NOCTTY), screen, kind, work);
}

// The lines that a terminal shows after `bytes`. The cursor is on the last one.
std::vector<std::string> Screen(std::string_view bytes, size_t columns) {
  std::vector<std::string> lines(1);
  size_t column = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] == '\r') {
      column = 0;
    } else if (bytes[i] == '\n') {
      lines.emplace_back();
    } else if (bytes.substr(i).starts_with("\x1b[K")) {
      lines.back().resize(column, ' ');
      i += 2;
    } else {
      if (column == columns) {
        lines.emplace_back();
        column = 0;
      }
      lines.back().resize(std::max(lines.back().size(), column + 1), ' ');
      lines.back()[column++] = bytes[i];
    }
  }
  return lines;
}

void Report(Progress& progress, int64_t step) {
  progress.Measure(step);
  progress.Print(0.25, 3e-4, {.samples_per_s = 123.4, .data_wait_s = 1, .seconds = 4}, /*always=*/true);
}

void ShortRun() {
  Progress progress(0, 100, 8, /*shows=*/true);
  Report(progress, 10);
  LOG(INFO) << "Saved.";
  Report(progress, 20);
  // The terminal's echo of Ctrl-C.
  fputs("^C", stderr);
  LOG(WARNING) << "Stopped.";
  progress.Advance(50);
}

TEST(ProgressTest, TheBarFitsEveryWidth) {
  const ProgressState state = {750, 1500, 0.1234, 4e-3, 123.4, 0.07, 185};
  for (int width = -3; width < 200; ++width) EXPECT_LE(std::ssize(FormatProgressBar(state, width)), std::max(width, 0));
  EXPECT_EQ(FormatProgressBar(state, 77),
            "[#####-----]  750/1500  loss 0.1234  lr 4.00e-03  123.4 samples/s  3m05s left");
  EXPECT_EQ(FormatProgressBar(state, 37), " 750/1500  loss 0.1234  3m05s left");
  EXPECT_THAT(FormatProgressBar(state, 120), HasSubstr("samples/s   7% waiting for data  3m05s left"));
}

TEST(ProgressTest, LogLinesScrollAboveTheBar) {
  for (const uint16_t columns : {30, 80, 200}) {
    EXPECT_THAT(
        Screen(OnTerminal(columns, ShortRun), columns),
        ElementsAre("dalle2: Saved.", "dalle2: warning: Stopped.", MatchesRegex("[-[# ]*]? *50/100 .* left"), ""))
        << columns;
  }
}

TEST(ProgressTest, TheBarReturnsAfterALogLineButNotAfterAnError) {
  const auto last_line = [](google::LogSeverity severity) {
    const std::string bytes = OnTerminal(80, [&] {
      Progress progress(0, 100, 8, /*shows=*/true);
      Report(progress, 10);
      google::LogMessage(__FILE__, __LINE__, severity).stream() << "news";
      _exit(0);
    });
    return Screen(bytes, 80).back();
  };
  EXPECT_THAT(last_line(google::GLOG_INFO), HasSubstr("10/100  loss 0.2500  lr 3.00e-04  123.4 samples/s"));
  EXPECT_EQ(last_line(google::GLOG_ERROR), "");
}

TEST(ProgressTest, OnlyOneRankDraws) {
  const auto other_rank = [] {
    Progress progress(0, 100, 8, /*shows=*/false);
    Report(progress, 10);
    progress.Advance(11);
  };
  EXPECT_EQ(OnTerminal(80, other_rank), "");
}

TEST(ProgressTest, APipeAndADumbTerminalGetPlainLines) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const auto plain = AllOf(HasSubstr("dalle2: step 10/100  loss 0.2500  lr 3.00e-04  123.4 samples/s  25% waiting"),
                           HasSubstr("step 20/100"), Not(HasSubstr("\x1b")));
  EXPECT_THAT(Capture(ends[1], ends[0], "xterm", ShortRun), AllOf(plain, Not(HasSubstr("\r"))));
  EXPECT_THAT(OnTerminal(80, ShortRun, "dumb"), plain);
}

}  // namespace
}  // namespace dalle2
