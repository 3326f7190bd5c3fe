// What all commands share: flags, --help, --version, the user's working folder, errors and exit statuses.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dalle2 {

struct Command {
  std::string_view name;
  std::string_view help;        // Usage and an example. The flags are listed after it.
  std::string_view flags_file;  // __FILE__ of the command's DEFINE_ lines. It accepts no other flags.
  // Takes the arguments that are not flags, and returns the exit status.
  std::function<absl::StatusOr<int>(const std::vector<std::string>&)> run;
  std::vector<std::string> list_flags = {};  // Those that may be given several times. FlagValues has all their values.
};

[[noreturn]] void RunCommand(const Command& command, int argc, char** argv);

bool FlagIsSet(const char* name);

// Each value that one of the command's `list_flags` was given, in order.
std::vector<std::string> FlagValues(const std::string& name);

// The commit, and the versions of LibTorch, CUDA and NCCL.
std::string BuildIdentity();

}  // namespace dalle2
