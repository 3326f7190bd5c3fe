// bin/dalle2 of the image, the tarball and the wheel: `dalle2 COMMAND` becomes libexec/COMMAND. It links no LibTorch.

#include <unistd.h>

#include <cstring>
#include <iostream>

#include "absl/strings/str_join.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/strings.h"
#include "dalle2/distributed/platform/host.h"

namespace dalle2 {
namespace {

// libibverbs looks for its drivers where the image has them. The tarball may be anywhere.
void PointAtVerbsDrivers(const Host& host) {
  if (host.installation == "/opt/dalle2") return;
  std::vector<std::string> drivers;
  for (const std::filesystem::path& file : host.List(host.installation / "etc/libibverbs.d")) {
    drivers.push_back(host.installation / "lib/libibverbs" / ("lib" + file.stem().string()));
  }
  if (!drivers.empty()) setenv("RDMAV_DRIVERS", absl::StrJoin(drivers, ":").c_str(), /*replace=*/0);
}

int Dispatch(int argc, char** argv) {
  const Host host = Host::Real();
  std::vector<std::string> commands;
  for (const std::filesystem::path& file : host.List(host.installation / "libexec"))
    commands.push_back(file.filename());
  const std::string word = argc > 1 ? argv[1] : "";
  if (word != "--version" && std::ranges::count(commands, word) == 0) {
    const bool asked = word == "--help" || word == "-h" || word == "help";
    if (!asked && !word.empty())
      std::cerr << "dalle2: error: there is no command '" << word << "'." << DidYouMean(word, commands) << "\n";
    (asked ? std::cout : std::cerr) << "Usage: dalle2 COMMAND [flags]\nCommands: " << absl::StrJoin(commands, ", ")
                                    << "\n`dalle2 COMMAND --help` explains each. `dalle2 train` alone runs a demo.\n";
    if (asked && !std::cout.flush()) return kExitFailure;
    return asked ? kExitDone : kExitBadInput;
  }
  PointAtVerbsDrivers(host);
  const std::string program = host.installation / "libexec" / (word == "--version" ? "train" : word);
  execv(program.c_str(), word == "--version" ? argv : argv + 1);
  std::cerr << "dalle2: error: cannot run " << program << ": " << std::strerror(errno) << ".\n";
  return kExitFailure;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) { return dalle2::Dispatch(argc, argv); }
