#include "dalle2/cluster/slurm_script.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Words = std::vector<std::string>;

// srun ends with the highest status of its tasks.
constexpr std::string_view kSupervision = R"sh(
# Slurm sends USR1 to this shell alone, shortly before the time limit. On TERM, from scancel or preemption, the ranks get
# their own signal, and this shell only has to wait while they save.
trap 'kill -USR1 "$step" 2> /dev/null' USR1
trap : TERM
# `scancel --batch --signal=USR2 JOB` ends the job for good, and lets the save take as long as it needs.
stopped=
trap 'stopped=yes; kill -USR1 "$step" 2> /dev/null' USR2
train &
step=$!
while kill -0 "$step" 2> /dev/null; do sleep 0.2; done # `wait` would end at each signal, and can lose one.
wait "$step"
status=$?

# 75 means "saved, run me again". A job that was cancelled is no longer RUNNING, and stays cancelled.
if ((status == 75)) && [[ -z $stopped && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  echo "Saved. Going back into the queue."
  if scontrol requeue "$SLURM_JOB_ID"; then
    scontrol update JobId="$SLURM_JOB_ID" StartTime=now # Otherwise it waits two minutes.
  else
    sbatch "$0" # This site does not requeue.
  fi
  exit
fi
exit "$status"
)sh";

bool IsPlain(std::string_view word, std::string_view punctuation) {
  return !word.empty() &&
         std::ranges::all_of(word, [&](char c) { return absl::ascii_isalnum(c) || absl::StrContains(punctuation, c); });
}

// sbatch splits a directive at spaces and at #, outside quotes.
absl::StatusOr<std::string> Directive(std::string_view option) {
  if (!option.starts_with('-') ||
      std::ranges::any_of(option, [](char c) { return absl::ascii_iscntrl(c) || c == '\\'; })) {
    return BadInput("sbatch cannot take '", option,
                    "'. An option starts with a dash, and has no backslash or line break.");
  }
  if (IsPlain(option, "_./:,=+@%-")) return absl::StrCat("#SBATCH ", option, "\n");
  const size_t name_end = option.find_first_of("= ");
  if (name_end == std::string_view::npos) return BadInput("sbatch cannot take '", option, "'. Write --name=value.");
  const std::string value = absl::StrReplaceAll(option.substr(name_end + 1), {{"\"", "\\\""}});
  return absl::StrCat("#SBATCH ", option.substr(0, name_end + 1), "\"", value, "\"\n");
}

absl::StatusOr<std::string> Directives(const Site& site, const SlurmJob& job) {
  Words options = {"--job-name=" + job.name, absl::StrCat("--nodes=", job.nodes),
                   absl::StrCat("--ntasks-per-node=", RanksPerNode(site))};
  if (site.gpus_per_node() > 0) options.push_back(absl::StrCat("--gres=gpu:", site.gpus_per_node()));
  options.push_back(site.has_cpus_per_rank() ? absl::StrCat("--cpus-per-task=", site.cpus_per_rank()) : "--exclusive");
  // --exclusive takes all of a node's cores, but not its memory.
  const auto is_of_memory = [](const std::string& option) {
    return option.starts_with("--mem") && !option.starts_with("--mem-bind");
  };
  if (!site.has_cpus_per_rank() && std::ranges::none_of(site.sbatch_options(), is_of_memory))
    options.emplace_back("--mem=0");
  if (!site.partition().empty()) options.push_back("--partition=" + site.partition());
  if (!site.account().empty()) options.push_back("--account=" + site.account());
  options.insert(options.end(),
                 {"--time=" + site.time(), absl::StrCat("--signal=B:USR1@", site.save_seconds()), "--requeue",
                  "--open-mode=append",
                  "--output=" + absl::StrReplaceAll(job.output_dir.string(), {{"%", "%%"}}) + "/slurm-%j.out"});
  options.insert(options.end(), site.sbatch_options().begin(), site.sbatch_options().end());
  std::string lines;
  for (const std::string& option : options) {
    ASSIGN_OR_RETURN(const std::string line, Directive(option));
    lines += line;
  }
  return lines;
}

absl::StatusOr<std::string> Exports(const Site& site) {
  Words variables(site.environment().begin(), site.environment().end());
  if (!site.master_suffix().empty()) variables.push_back("DALLE2_MASTER_SUFFIX=" + site.master_suffix());
  std::string lines;
  for (const std::string& variable : variables) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(variable, absl::MaxSplits('=', 1));
    if (!IsPlain(parts.first, "_") || absl::ascii_isdigit(variable[0]) || !absl::StrContains(variable, '=')) {
      return BadInput("site.environment has '", variable, "'. Write NAME=VALUE.");
    }
    absl::StrAppend(&lines, "export ", parts.first, "=", ShellQuote(parts.second), "\n");
  }
  return lines;
}

// --bind splits its value at commas and colons. --mount reads it as CSV, which can quote them.
Words Mount(const std::string& folder) {
  if (folder.find_first_of(",:\"\\") == std::string::npos) return {"--bind", folder};
  const std::string quoted = absl::StrReplaceAll(folder, {{"\"", "\"\""}});
  return {"--mount", absl::StrCat("type=bind,\"source=", quoted, "\",\"destination=", quoted, "\"")};
}

// The lines of the command. `exec` hands its arguments on as they are, while `run` would let a shell expand them.
std::vector<Words> Command(const Site& site, const SlurmJob& job) {
  // The ranks bind themselves, next to their GPUs. A rank that ends with 75 must not get the others killed.
  std::vector<Words> lines = {{"exec", "srun", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=60"}};
  if (site.has_cpus_per_rank()) lines[0].push_back(absl::StrCat("--cpus-per-task=", site.cpus_per_rank()));
  if (!job.image.empty()) {
    Words& exec = lines.emplace_back(Words{site.apptainer(), "exec"});
    if (site.gpus_per_node() > 0) exec.emplace_back("--nv");
    exec.insert(exec.end(), site.apptainer_options().begin(), site.apptainer_options().end());
    std::set<Path> folders(job.folders.begin(), job.folders.end());
    folders.insert(site.binds().begin(), site.binds().end());
    std::string last;
    for (const Path& folder : folders) {
      if (folder == "/" || (!last.empty() && folder.string().starts_with(last + "/"))) continue;
      lines.push_back(Mount(last = folder));
    }
    lines.push_back({"--pwd", job.working_folder, job.image});
  }
  lines.push_back(job.program);
  for (const std::string& argument : job.arguments) lines.push_back({argument});
  return lines;
}

}  // namespace

int RanksPerNode(const Site& site) {
  return site.gpus_per_node() > 0 ? site.gpus_per_node() : std::max(site.ranks_per_node(), 1);
}

std::string ShellQuote(std::string_view word) {
  return IsPlain(word, "_./:,=+@%-") ? std::string(word) : "'" + absl::StrReplaceAll(word, {{"'", R"('\'')"}}) + "'";
}

absl::StatusOr<int64_t> SlurmSeconds(std::string_view time) {
  absl::Status bad = BadInput("the time limit is '", time, "'. Write minutes, H:MM:SS or D-H:MM:SS.");
  std::vector<int64_t> numbers;
  for (const std::string_view part : absl::StrSplit(time, absl::ByAnyChar("-:"))) {
    if (part.size() > 9 || !absl::SimpleAtoi(part, &numbers.emplace_back())) return bad;
  }
  const bool has_days = absl::StrContains(time, '-');
  if (numbers.size() > (has_days ? 4 : 3) || (has_days && time.rfind('-') != time.find_first_of("-:"))) return bad;
  constexpr std::array<int64_t, 4> kUnits = {86400, 3600, 60, 1};
  const size_t first_unit = has_days ? 0 : numbers.size() == 3 ? 1 : 2;
  int64_t seconds = 0;
  for (size_t i = 0; i < numbers.size(); ++i) seconds += numbers[i] * kUnits[first_unit + i];
  return seconds;
}

absl::StatusOr<std::string> SlurmScript(const Site& site, const SlurmJob& job) {
  if (site.needs_account() && site.account().empty()) return BadInput("this site charges a project. Give --account.");
  if (site.gpus_per_node() > 0 && site.has_ranks_per_node()) {
    return BadInput("site.ranks_per_node is for nodes without GPUs. With them, one rank runs on each.");
  }
  ASSIGN_OR_RETURN(const int64_t seconds, SlurmSeconds(site.time()));
  if (seconds < site.save_seconds() + 120) {
    return BadInput("the time limit is ", site.time(), ", and the job would be told to save ", site.save_seconds(),
                    " s before it, with no time to train. Raise --time, or lower site.save_seconds.");
  }
  ASSIGN_OR_RETURN(const std::string directives, Directives(site, job));
  ASSIGN_OR_RETURN(const std::string exports, Exports(site));
  std::string setup;
  for (const std::string& line : site.setup()) absl::StrAppend(&setup, line, "\n");
  const std::string command = absl::StrJoin(Command(site, job), " \\\n    ", [](std::string* out, const Words& line) {
    *out += absl::StrJoin(line, " ", [](std::string* words, const std::string& word) { *words += ShellQuote(word); });
  });
  return absl::StrCat("#!/bin/bash\n# `dalle2 launch` wrote this. Submitting it again resumes the run.\n", directives,
                      "\n", setup, exports, "cd ", ShellQuote(job.working_folder.string()), " || exit\n\ntrain() {\n  ",
                      command, "\n}\n", kSupervision);
}

}  // namespace dalle2
