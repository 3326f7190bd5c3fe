// Runs our commands as a user would.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "dalle2/base/environment.h"
#include "dalle2/io/file.h"

namespace dalle2 {

using Arguments = std::vector<std::string>;

inline Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Finished {
  int status;          // 128 plus the signal, if one killed it.
  std::string output;  // Standard output and standard error.
};

// The status of a command that has not ended in two minutes.
inline constexpr int kHangs = -1;

// Turns a status from waitpid into that of a Finished.
int ShellStatus(int wait_status);

class Process {
 public:
  // The variables are added to this process's. The destructor kills it.
  explicit Process(const Arguments& arguments, const Environment& variables = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  std::vector<pid_t> Children() const;
  std::string Output() const;
  bool HasEnded() const;
  Finished Wait();

 private:
  Path log_;
  pid_t pid_ = 0;
};

// The path of //dalle2:NAME, which the test must have in its `data`.
std::string CommandPath(const std::string& name);

// Polls for up to two minutes.
bool Eventually(const std::function<bool()>& condition);

}  // namespace dalle2
