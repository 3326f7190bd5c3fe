// Writes the sbatch script of a training run. All that comes from a user is quoted, except a site's `setup` lines.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/site.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Paths are absolute.
struct SlurmJob {
  std::string name;
  int nodes = 1;
  std::vector<int> unfit_counts;  // The numbers below `nodes` on which the run cannot go on.
  Path working_folder;
  Path output_dir;
  std::string stage;  // Its --stage, which `arguments` has too.
  // With an image, `program` is a command inside it, and `folders` are bound into it.
  Path image;
  std::vector<Path> folders;
  std::vector<std::string> program;
  std::vector<std::string> arguments;
};

int RanksPerNode(const Site& site);

// Another command of the same installation: {"dalle2", "doctor"} for {"dalle2", "train"}, and bin/doctor for bin/train.
std::vector<std::string> Sibling(std::vector<std::string> program, std::string_view command);

absl::StatusOr<std::string> SlurmScript(const Site& site, const SlurmJob& job);

// One word for a POSIX shell.
std::string ShellQuote(std::string_view word);

// From minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S.
absl::StatusOr<int64_t> SlurmSeconds(std::string_view time);

}  // namespace dalle2
