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
#include "dalle2/cluster/slurm_supervision.h"

namespace dalle2 {
namespace {

using Words = std::vector<std::string>;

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

std::string NodesToAskFor(const Site& site, const SlurmJob& job) {
  const int most = job.nodes + site.spare_nodes();
  if (!site.start_with_min_nodes()) return absl::StrCat(most);
  int fewest = site.min_nodes();
  while (std::ranges::count(job.unfit_counts, fewest) > 0) ++fewest;
  return absl::StrCat(fewest, "-", most);
}

absl::StatusOr<std::string> Directives(const Site& site, const SlurmJob& job) {
  Words options = {"--job-name=" + job.name, "--nodes=" + NodesToAskFor(site, job),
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
  if (site.max_restarts() > 0) options.emplace_back("--no-kill");  // The job outlives a node that fails.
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

using Lines = std::vector<std::string>;

std::string Quoted(const Words& words) {
  return absl::StrJoin(words, " ", [](std::string* out, const std::string& word) { *out += ShellQuote(word); });
}

// The lines that run one of our commands. `exec` hands its arguments on as they are, while `run` would let a shell
// expand them.
Lines Command(const Site& site, const SlurmJob& job, const Words& program, const Words& arguments, bool uses_gpus) {
  Lines lines;
  if (!job.image.empty()) {
    Words exec = {site.apptainer(), "exec"};
    if (uses_gpus) exec.emplace_back("--nv");
    exec.insert(exec.end(), site.apptainer_options().begin(), site.apptainer_options().end());
    lines.push_back(Quoted(exec));
    std::set<Path> folders(job.folders.begin(), job.folders.end());
    folders.insert(site.binds().begin(), site.binds().end());
    std::string last;
    for (const Path& folder : folders) {
      if (folder == "/" || (!last.empty() && folder.string().starts_with(last + "/"))) continue;
      lines.push_back(Quoted(Mount(last = folder)));
    }
    lines.push_back(Quoted({"--pwd", job.working_folder, job.image}));
  }
  lines.push_back(Quoted(program));
  for (const std::string& argument : arguments) lines.push_back(ShellQuote(argument));
  return lines;
}

// The functions that the supervision calls.
std::string Functions(const Site& site, const SlurmJob& job) {
  constexpr std::string_view kBreak = " \\\n    ";
  const bool has_gpus = site.gpus_per_node() > 0;
  // The ranks bind themselves, next to their GPUs. A rank that ends with 75 must not get the others killed.
  std::string srun = "srun --cpu-bind=none --kill-on-bad-exit=0 --wait=60";
  if (site.has_cpus_per_rank()) absl::StrAppend(&srun, " --cpus-per-task=", site.cpus_per_rank());
  absl::StrAppend(&srun, R"( "$@")", kBreak);
  const std::string train = absl::StrJoin(Command(site, job, job.program, job.arguments, has_gpus), kBreak);

  const std::string folder = "--output_dir=" + job.output_dir.string();
  const Words checks = has_gpus ? Words{folder, "--require_gpus"} : Words{folder};
  const std::string doctor =
      absl::StrJoin(Command(site, job, Sibling(job.program, "doctor"), checks, has_gpus), kBreak);
  const std::string restarts =
      absl::StrJoin(Command(site, job, Sibling(job.program, "restarts"), {folder}, /*uses_gpus=*/false), kBreak);
  return absl::StrCat("train() {\n  exec ", srun, train, "\n}\n\n",  //
                      "doctor() {\n  timeout --kill-after=2 ", site.doctor_seconds(), " ", srun, doctor, "\n}\n\n",
                      "restarts() {\n  command ", restarts, R"( "$@")", "\n}\n");
}

// The variables that the supervision reads.
std::string Variables(const Site& site, const SlurmJob& job) {
  return absl::StrCat(
      "output_dir=", ShellQuote(job.output_dir.string()), "\nstage=", ShellQuote(job.stage), "\nnodes=", job.nodes,
      "\nranks_per_node=", RanksPerNode(site), "\nspare_nodes=", site.spare_nodes(), "\nmin_nodes=", site.min_nodes(),
      "\nunfit_counts=", ShellQuote(absl::StrJoin(job.unfit_counts, " ")),
      " # Numbers of nodes that the parallel layout cannot use.\nmax_restarts=", site.max_restarts(), "\n");
}

}  // namespace

int RanksPerNode(const Site& site) {
  return site.gpus_per_node() > 0 ? site.gpus_per_node() : std::max(site.ranks_per_node(), 1);
}

std::vector<std::string> Sibling(std::vector<std::string> program, std::string_view command) {
  program.back() = Path(program.back()).replace_filename(command);
  return program;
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
  if (site.min_nodes() > job.nodes)
    return BadInput("site.min_nodes is ", site.min_nodes(), ", which is more than --nodes. Lower it.");
  if (site.spare_nodes() > 0 && site.max_restarts() == 0)
    return BadInput("site.max_restarts is 0, so no spare would ever be used. Raise it, or leave out site.spare_nodes.");
  ASSIGN_OR_RETURN(const int64_t seconds, SlurmSeconds(site.time()));
  if (seconds < site.save_seconds() + 120) {
    return BadInput("the time limit is ", site.time(), ", and the job would be told to save ", site.save_seconds(),
                    " s before it, with no time to train. Raise --time, or lower site.save_seconds.");
  }
  ASSIGN_OR_RETURN(const std::string directives, Directives(site, job));
  ASSIGN_OR_RETURN(const std::string exports, Exports(site));
  std::string setup;
  for (const std::string& line : site.setup()) absl::StrAppend(&setup, line, "\n");
  return absl::StrCat("#!/bin/bash\n# `dalle2 launch` wrote this. Submitting it again resumes the run.\n", directives,
                      "\n", setup, exports, "cd ", ShellQuote(job.working_folder.string()), " || exit\n\n",
                      Variables(site, job), "\n", Functions(site, job), SlurmSupervision());
}

}  // namespace dalle2
