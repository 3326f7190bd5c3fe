#include "dalle2/cli/command.h"

#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <map>
#include <set>
#include <span>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/exceptions.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/cli/commit.h"
#include "dalle2/cli/process.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/comm/world.h"
#include "dalle2/distributed/platform/gpu.h"
#include "dalle2/kernels/matmul.h"
#include "gflags/gflags.h"
#include "torch/version.h"

namespace dalle2 {
namespace {

using Flags = std::vector<gflags::CommandLineFlagInfo>;

constexpr std::string_view kMemoryCures =
    " For the data, lower train.global_batch_size or data.prefetch. For activations, lower train.micro_batch_size or "
    "set parallel.recompute=true. For the model's state, set "
    "parallel.zero_stage or parallel.offload. `train --dry_run --device_gib=N` (with train.device=cpu for a CPU run) "
    "finds a layout that fits.";

// Flags that users know from other programs.
struct ForeignFlags {
  std::string_view commands;
  std::string_view names;
  std::string_view advice;
};

constexpr ForeignFlags kForeignFlags[] = {
    {"train launch", "resume resume_from resume_from_checkpoint",
     " A run resumes by itself when it is given the same --output_dir. --from branches from a checkpoint."},
    {"sample", "guidance_scale guidance cfg_scale cfg", " Did you mean --cond_scale?"},
    {"sample", "width height resolution image_size", " Did you mean --size=WIDTHxHEIGHT?"},
    {"sample", "num_inference_steps", " Did you mean --steps?"},
    {"sample", "num_images num_images_per_prompt num_samples", " Did you mean --count?"},
};

std::map<std::string, std::vector<std::string>>& ListFlagValues() {
  static std::map<std::string, std::vector<std::string>> values;
  return values;
}

Flags FlagsOf(const Command& command) {
  Flags flags;
  gflags::GetAllFlags(&flags);
  std::erase_if(flags, [&](const auto& flag) { return flag.filename != command.flags_file; });
  return flags;
}

void PrintHelp(const Command& command) {
  std::cout << command.help << "\nFlags:\n";
  for (const auto& flag : FlagsOf(command)) {
    const bool plain = flag.default_value.empty() || flag.default_value == "0" || flag.default_value == "false";
    std::cout << absl::StrFormat("  --%-16s %s%s\n", flag.name, flag.description,
                                 plain ? "" : " Default: " + flag.default_value + ".");
  }
}

std::string KeyOf(const std::string& setting) { return setting.substr(0, setting.find('=')); }

// Whether an override of `key` undoes a more specific one, as `optimizer` does `optimizer.lr`, and `seed` `prior:seed`.
bool Replaces(const std::string& key, const std::string& specific) {
  const std::string without_stage = specific.substr(specific.find(':') + 1);
  const auto is_within = [&](const std::string& other) {
    return (other + ".").starts_with(key + ".") || other.starts_with(key + "[");
  };
  return key != specific && (is_within(specific) || is_within(without_stage));
}

// Scripts rely on the last one winning, so this is no error. Each setting is NAME=VALUE.
void WarnOfRepeats(const std::vector<std::string>& settings) {
  const Environment environment = CurrentEnvironment();
  if (environment.contains(kNprocIndexVariable) || WorldFromEnvironment(environment).value_or(World()).rank > 0) return;
  std::map<std::string, std::set<std::string>> values;
  for (const std::string& setting : settings) values[KeyOf(setting)].insert(setting);
  for (auto later = settings.begin(); later != settings.end(); ++later) {
    for (const std::string& earlier : std::span(settings.begin(), later)) {
      LOG_IF(WARNING, Replaces(KeyOf(*later), KeyOf(earlier)))
          << KeyOf(*later) << " comes after " << KeyOf(earlier) << ", and replaces it. Put the more specific one last.";
    }
  }
  for (const auto& [name, distinct] : values) {
    LOG_IF(WARNING, distinct.size() > 1) << name << " is given " << distinct.size()
                                         << " different values, and only the last one counts."
                                         << (name.ends_with("url")
                                                 ? " Quote a pattern with braces, or the shell expands it."
                                                 : "");
  }
}

bool HasWord(std::string_view words, std::string_view word) {
  const std::set<std::string_view> all = absl::StrSplit(words, ' ');
  return all.contains(word);
}

std::string AdviceForUnknownFlag(const Command& command, const std::string& name) {
  constexpr std::string_view kNoDashes = " A config key takes no dashes.";
  if (absl::StrContains(name, '.')) return std::string(kNoDashes);
  for (const ForeignFlags& foreign : kForeignFlags) {
    if (HasWord(foreign.commands, command.name) && HasWord(foreign.names, name)) return std::string(foreign.advice);
  }
  std::vector<std::string> names;
  for (const auto& known : FlagsOf(command)) names.push_back("--" + known.name);
  if (std::string hint = DidYouMean("--" + name, names); !hint.empty()) return hint;
  // What other trainers have as flags, such as --lr, are config keys here.
  if (HasWord("train launch", command.name)) {
    const Config config;
    if (CheckKey(name, {&config}).ok()) return std::string(kNoDashes);
    if (const std::string hint = SuggestKey(name, {&config}); !hint.empty()) return absl::StrCat(hint, kNoDashes);
  }
  return " See --help.";
}

// gflags' own parser takes the flags of every library, and exits with status 1 on a mistake.
absl::StatusOr<std::vector<std::string>> ParseFlags(const Command& command, const std::vector<std::string>& arguments) {
  const Flags flags = FlagsOf(command);
  std::vector<std::string> rest;
  std::vector<std::string> settings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::string_view text = arguments[i];
    if (text == "--") continue;
    if (!absl::ConsumePrefix(&text, "--") && !absl::ConsumePrefix(&text, "-")) {
      rest.push_back(arguments[i]);
      settings.push_back(arguments[i]);
      continue;
    }
    const size_t equals = text.find('=');
    const std::string name = absl::StrReplaceAll(text.substr(0, equals), {{"-", "_"}});
    const auto flag = std::ranges::find(flags, name, &gflags::CommandLineFlagInfo::name);
    if (flag == flags.end())
      return BadInput(command.name, " has no flag --", name, ".", AdviceForUnknownFlag(command, name));
    std::string value = "true";
    if (equals != std::string_view::npos) {
      value = text.substr(equals + 1);
    } else if (flag->type != "bool") {
      ++i;
      if (i == arguments.size() || arguments[i].starts_with("--")) return BadInput("--", name, " needs a value.");
      value = arguments[i];
    }
    // An empty value is most often a shell variable that was never set.
    if (value.empty()) return BadInput("--", name, " is empty. Give a value, or leave the flag out.");
    if (gflags::SetCommandLineOption(name.c_str(), value.c_str()).empty()) {
      return BadInput("--", name, " takes a value of type ", flag->type, ", not '", value, "'.");
    }
    if (std::ranges::count(command.list_flags, name) > 0) {
      ListFlagValues()[name].push_back(value);
    } else {
      settings.push_back(absl::StrCat("--", name, "=", value));
    }
  }
  WarnOfRepeats(settings);
  return rest;
}

absl::StatusOr<int> Run(const Command& command, const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    if (argument == "--help" || argument == "-h") {
      PrintHelp(command);
      return kExitDone;
    }
    if (argument == "--version") {
      std::cout << BuildIdentity() << "\n";
      return kExitDone;
    }
  }
  // `bazel run` starts programs in a folder of its own.
  if (const char* folder = getenv("BUILD_WORKING_DIRECTORY"); folder != nullptr && chdir(folder) != 0) {
    return BadInput("cannot enter ", folder, ", which BUILD_WORKING_DIRECTORY names.");
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> rest, ParseFlags(command, arguments));
  try {
    return command.run(rest);
  } catch (const std::exception& error) {
    return FromException(error);
  }
}

}  // namespace

void RunCommand(const Command& command, int argc, char** argv) {
  PrepareProcess();
  InitLogging(argv[0]);
  ReplaceMklMatmul();
  absl::StatusOr<int> result = Run(command, {argv + 1, argv + argc});
  if (const absl::Status flushed = FlushStandardOutput(); !flushed.ok() && result.value_or(kExitFailure) == kExitDone)
    result = flushed;
  int status = result.value_or(kExitFailure);
  if (absl::IsInvalidArgument(result.status()) || absl::IsDataLoss(result.status())) status = kExitBadInput;
  if (absl::IsCancelled(result.status())) status = kExitRunAgain;
  if (IsReportedElsewhere(result.status())) {
    sleep(1);  // A launcher kills all ranks when the first fails, and rank 0 has yet to say why.
  } else if (absl::IsCancelled(result.status())) {
    LOG(INFO) << "Stopped by a signal while waiting for data. The same command resumes.";
  } else if (!result.ok()) {
    LOG(ERROR) << result.status().message() << (absl::IsResourceExhausted(result.status()) ? kMemoryCures : "");
  }
  // After an error, threads may still be waiting for a rank that is gone. Static destructors would wait for them.
  _exit(status);
}

bool FlagIsSet(const char* name) { return !gflags::GetCommandLineFlagInfoOrDie(name).is_default; }

std::vector<std::string> FlagValues(const std::string& name) { return ListFlagValues()[name]; }

std::string BuildIdentity() {
  const std::string gpu =
      CudaVersion().empty() ? "no CUDA, no NCCL" : absl::StrCat("CUDA ", CudaVersion(), ", NCCL ", NcclVersion());
  return absl::StrCat("dalle2 ", Commit(), " (LibTorch ", TORCH_VERSION, ", ", gpu, ")");
}

}  // namespace dalle2
