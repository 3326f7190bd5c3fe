#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/transport.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

// What a shell command prints. A command cannot seek, so the bytes before the offset are read and dropped.
class PipeStream : public Stream {
 public:
  PipeStream(Url url, Request request, int64_t offset)
      : url_(std::move(url)), request_(std::move(request)), unwanted_(offset) {}
  PipeStream(const PipeStream&) = delete;
  PipeStream& operator=(const PipeStream&) = delete;

  ~PipeStream() override {
    // Killed before its output is closed, the command has no broken pipe to complain of.
    if (child_ > 0) {
      kill(-child_, SIGKILL);
      waitpid(child_, nullptr, 0);
    }
    close(output_);
    close(errors_);
  }

  absl::Status Start() {
    std::array<int, 2> ends{};
    errors_ = memfd_create("stderr", MFD_CLOEXEC);
    if (errors_ < 0 || pipe2(ends.data(), O_CLOEXEC) != 0) return FileError("start", url_.Shown(), errno);
    output_ = ends[0];
    fcntl(output_, F_SETPIPE_SZ, 1 << 20);
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    const absl::Cleanup tidy = [&] {
      posix_spawn_file_actions_destroy(&actions);
      posix_spawnattr_destroy(&attributes);
      close(ends[1]);
    };
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, errors_, STDERR_FILENO);
    // In a group of its own it can be killed whole, and Ctrl-C reaches only the trainer.
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigaddset(&signals, SIGPIPE);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    // Without pipefail, a download that dies inside `a | b` would pass for a short file.
    std::array<const char*, 6> words = {"bash", "-o", "pipefail", "-c", url_.text().c_str(), nullptr};
    const int error = posix_spawnp(&child_, "bash", &actions, &attributes, const_cast<char**>(words.data()), environ);
    return error == 0 ? absl::OkStatus() : FileError("start", "bash", error);
  }

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    for (absl::Time heard = absl::Now(); child_ > 0;) {
      pollfd waiting = {output_, POLLIN, 0};
      const int ready = poll(&waiting, 1, /*timeout=*/100);
      if (ready == 0) {
        RETURN_IF_ERROR(KeepWaiting(request_, absl::ToDoubleSeconds(absl::Now() - heard)));
        continue;
      }
      heard = absl::Now();
      const size_t size = unwanted_ > 0 ? std::min<size_t>(unwanted_, out.size()) : out.size();
      const ssize_t count = ready < 0 ? -1 : read(output_, out.data(), size);
      if (count < 0 && errno != EINTR) return FileError("read", url_.Shown(), errno);
      if (count == 0) RETURN_IF_ERROR(Finish());
      if (count > 0 && unwanted_ == 0) return count;
      unwanted_ -= std::max<ssize_t>(count, 0);
    }
    return 0;
  }

 private:
  absl::Status Finish() {
    int status = 0;
    while (waitpid(child_, &status, 0) < 0 && errno == EINTR) {
    }
    child_ = 0;
    if (status == 0) return unwanted_ == 0 ? absl::OkStatus() : absl::UnavailableError("it printed less than before");
    std::string said(1000, '\0');
    said.resize(std::max<ssize_t>(pread(errors_, said.data(), said.size(), 0), 0));
    // The last word may be a secret that was cut in two.
    if (said.size() == 1000) said.erase(said.find_last_of(" \n") + 1);
    said = url_.WithoutSecrets(std::string(absl::StripAsciiWhitespace(said)));
    std::ranges::replace_if(said, [](unsigned char c) { return c < ' '; }, ' ');
    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (code == 126 || code == 127)
      return BadInput("cannot run ", url_, ": ", said, ". Install it, or use s3:// or https://.");
    return absl::UnavailableError(absl::StrCat("it ended with status ", code, said.empty() ? "" : ": ", said));
  }

  Url url_;
  Request request_;
  int64_t unwanted_;
  pid_t child_ = 0;
  int output_ = -1;
  int errors_ = -1;
};

class PipeTransport : public Transport {
 public:
  explicit PipeTransport(Request request) : request_(std::move(request)) {}

  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t /*length*/) const override {
    auto stream = std::make_unique<PipeStream>(url, request_, offset);
    RETURN_IF_ERROR(stream->Start());
    return stream;
  }

  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& /*url*/) const override { return FileInfo(); }

  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    return BadInput(folder, " is a command, and cannot be listed. Give a folder, or a range with both ends.");
  }

 private:
  Request request_;
};

}  // namespace

std::unique_ptr<Transport> MakePipeTransport(const Request& request) {
  return std::make_unique<PipeTransport>(request);
}

}  // namespace dalle2
