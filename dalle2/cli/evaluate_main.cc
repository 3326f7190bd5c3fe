#include <cmath>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/cli/command.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/distributed/platform/local_ranks.h"
#include "dalle2/evaluation/evaluate.h"
#include "dalle2/metrics/feature_extractor.h"
#include "gflags/gflags.h"
#include "nlohmann/json.hpp"

DEFINE_string(checkpoint, "",
              "A run or one of its checkpoints. A recipe's folder, or A,B,..., samples with all stages.");
DEFINE_string(real, "", "A folder or shards of real images, as data.url.");
DEFINE_string(generated, "", "A folder or shards of generated images.");
DEFINE_string(metrics, "",
              "Of fid, kid, inception_score, lpips, clip_score and fd_dinov2, or none. Default: the config's, or fid.");
DEFINE_bool(json, false, "Print the results as JSON.");
DEFINE_bool(no_ema, false, "Use the live weights instead of their moving average.");
DEFINE_int32(nproc, 1, "Ranks to start on this node.");
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/registry.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kHelp = R"(Computes the metrics of a checkpoint, or of generated images.

Usage:    dalle2 evaluate --checkpoint=DIR [--metrics=fid,kid,...] [--json] [key=value ...]
          dalle2 evaluate --real=URL --generated=URL [--metrics=fid,kid,...] [--json] [key=value ...]
Example:  dalle2 evaluate --checkpoint=runs/a --metrics=fid,fd_dinov2 evaluate.samples=10000

key=value sets evaluate.*, or the data, the encoders, the sampler and the device. See docs/watching.md.
)";

absl::Status ChooseScores(EvaluateConfig& evaluate, bool draws) {
  const Strings known = {"fid", "kid", "inception_score", "lpips", "clip_score", "fd_dinov2"};
  if (FLAGS_metrics.empty()) {
    if (draws && ConfiguredScores(evaluate).empty()) evaluate.mutable_fid();
    return absl::OkStatus();
  }
  Strings wanted =
      absl::StrSplit(absl::AsciiStrToLower(FLAGS_metrics == "none" ? "" : FLAGS_metrics), ',', absl::SkipEmpty());
  std::ranges::replace(wanted, "is", "inception_score");
  for (const std::string& name : wanted) {
    if (std::ranges::count(known, name) == 0)
      return BadInput("--metrics has '", name, "', which is no metric.", DidYouMean(name, known), " See --help.");
  }
  for (const std::string& name : known) {
    const bool on = std::ranges::count(wanted, name) > 0;
    if (on != ConfiguredScores(evaluate).contains(name)) RETURN_IF_ERROR(SetField(name, on ? "{}" : "", evaluate));
  }
  return absl::OkStatus();
}

absl::Status Override(const Strings& overrides, bool draws, Config& config) {
  // Those of the machine that trained it.
  config.clear_parallel();
  config.mutable_train()->clear_device();
  config.mutable_train()->clear_threads();
  config.mutable_train()->clear_bitwise();
  const auto takes = [](std::string_view key) {
    return KeyHasOption(key, *Config::descriptor(), "for_evaluate") ||
           (!FLAGS_checkpoint.empty() && KeyHasOption(key, *Config::descriptor(), "for_evaluate_checkpoint"));
  };
  for (const std::string& text : overrides) {
    if (takes(text)) continue;
    const std::string hint = SuggestKey(text.substr(0, text.find('=')), {&config}, takes);
    return BadInput("'", text, "' has no meaning here.", hint.empty() ? " See --help." : hint);
  }
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  RETURN_IF_ERROR(CheckBounds(config));
  return ChooseScores(*config.mutable_evaluate(), draws);
}

absl::Status CheckFlags(const EvaluateConfig& evaluate) {
  if (FLAGS_nproc < 1) return BadInput("--nproc must be at least 1.");
  if (FLAGS_checkpoint.empty() == FLAGS_generated.empty() || (!FLAGS_checkpoint.empty() && !FLAGS_real.empty()))
    return BadInput("evaluate needs either --checkpoint, or --real and --generated. See --help.");
  if (FLAGS_generated.empty()) return absl::OkStatus();
  if (FLAGS_no_ema) return BadInput("--no_ema goes with --checkpoint.");
  if (FLAGS_real.empty() &&
      (evaluate.has_fid() || evaluate.has_kid() || evaluate.has_lpips() || evaluate.has_fd_dinov2()))
    return BadInput("only inception_score and clip_score do without real images. Give --real.");
  return absl::OkStatus();
}

absl::Status Print(const Metrics& metrics, const std::map<std::string, std::string>& networks) {
  nlohmann::ordered_json all;
  Strings missing;
  for (const auto& [name, value] : metrics) {
    std::visit([&](auto number) { all[name] = number; }, value);
    if (!FLAGS_json) std::visit([&](auto number) { std::cout << name << ": " << number << "\n"; }, value);
    if (!std::isfinite(all[name].get<double>())) missing.push_back(name);
  }
  if (!networks.empty()) all["networks"] = networks;
  for (const auto& [metric, network] : networks) {
    if (!FLAGS_json) std::cout << "network of " << metric << ": " << network << "\n";
  }
  if (FLAGS_json) std::cout << all.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) << "\n";
  if (missing.empty()) return absl::OkStatus();
  return BadInput(missing[0],
                  " has no value. A distance needs two images on each side, clip_score needs captions, and lpips "
                  "needs images of the same names.");
}

absl::StatusOr<int> RunEvaluate(const Strings& overrides, char** argv) {
  Config config;
  std::vector<Path> checkpoints;
  std::optional<Cascade> cascade;
  std::string trained_clip;
  if (!FLAGS_checkpoint.empty()) {
    ASSIGN_OR_RETURN(checkpoints, FindCheckpoints(FLAGS_checkpoint));
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(checkpoints[0]));
    config = manifest.config();
    // A run on stored embeddings need not name the CLIP that made them.
    for (const FrozenModel& frozen : manifest.frozen()) {
      if (frozen.kind() == "CLIP") trained_clip = frozen.source();
    }
  }
  if (checkpoints.size() > 1) {
    ASSIGN_OR_RETURN(cascade, Cascade::Open(FLAGS_checkpoint));
    if (cascade->decoders.empty())
      return BadInput("none of these stages generates images. Give --checkpoint one of them.");
    config = cascade->decoders.back().config;
    EncoderConfig downloads;
    if (config.encoder().has_cache_dir()) downloads.set_cache_dir(config.encoder().cache_dir());
    if (config.encoder().has_offline()) downloads.set_offline(config.encoder().offline());
    *config.mutable_encoder() = downloads;
    trained_clip = cascade->NameOfClip();
  }
  RETURN_IF_ERROR(Override(overrides, MakeFamily(config)->Traits().makes_images(), config));
  RETURN_IF_ERROR(CheckFlags(config.evaluate()));
  if (config.evaluate().has_clip_score() && config.evaluate().clip_score().clip().empty() &&
      config.encoder().clip().empty() && !trained_clip.empty())
    config.mutable_evaluate()->mutable_clip_score()->set_clip(trained_clip);
  ASSIGN_OR_RETURN(const World world, WorldFromEnvironment(CurrentEnvironment()));
  if (cascade && world.size * FLAGS_nproc > 1)
    return BadInput("several stages sample together on one rank only. Start one.");
  if (cascade) {
    // The last stage takes the overrides, and keeps its own encoders.
    Config& last = cascade->decoders.back().config;
    const EncoderConfig own = last.encoder();
    last = config;
    *last.mutable_encoder() = own;
  }
  static const std::atomic<bool> kNeverStopped = false;  // NOLINT(readability-identifier-naming)
  if (FLAGS_nproc > 1 && !IsLocalRank()) return RunLocalRanks(FLAGS_nproc, argv, kNeverStopped);

  ASSIGN_OR_RETURN(const Job job, JoinJob(world, config));
  const auto score = [&] {
    if (cascade) return EvaluateCascade(*cascade, config, !FLAGS_no_ema, job);
    return checkpoints.empty() ? EvaluateImages(FLAGS_real, FLAGS_generated, config, job)
                               : EvaluateCheckpoint(checkpoints[0], config, !FLAGS_no_ema, job);
  };
  ASSIGN_OR_RETURN(const Metrics metrics, score());
  job.group->Close();
  if (world.rank == 0) RETURN_IF_ERROR(Print(metrics, NetworksOfMetrics(config)));
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  const auto run = [argv](const std::vector<std::string>& overrides) { return dalle2::RunEvaluate(overrides, argv); };
  dalle2::RunCommand({"evaluate", dalle2::kHelp, __FILE__, run}, argc, argv);
}
