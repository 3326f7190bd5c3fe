#include "dalle2/training/fine_tuning.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/nn/patterns.h"
#include "dalle2/optim/groups.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kHowToList = "Without this key, `train --list_parameters` prints all names.";

absl::Status CheckPatternsOf(const std::string& key, const Strings& patterns, const Network& network) {
  Strings names;
  for (const NamedParameter& named : network.Parameters()) names.push_back(named.name);
  const absl::Status status = CheckPatterns(patterns, names);
  return status.ok() ? status : BadInput(key, ": ", status.message(), " ", kHowToList);
}

absl::Status CheckGroup(const OptimizerConfig& optimizer, int index, const Network& network, const Freezing& freezing) {
  const OptimizerConfig::Group& group = optimizer.groups(index);
  const std::string key = absl::StrCat("optimizer.groups[", index, "]");
  RETURN_IF_ERROR(
      CheckPatternsOf(key + ".parameters", {group.parameters().begin(), group.parameters().end()}, network));
  bool trains = false;
  bool decays = false;
  for (const auto& [name, parameter] : network.Parameters()) {
    if (freezing.IsFrozen(name) || GroupOf(optimizer, name) != index + 1) continue;
    trains = true;
    if (parameter->shape.size() >= 2) decays = true;
  }
  if (!trains) {
    return BadInput(key,
                    " has no effect: each of its parameters is frozen, or belongs to an earlier group. Leave the "
                    "group out, or put it first.");
  }
  if (group.weight_decay() > 0 && !decays) {
    return BadInput(key,
                    ".weight_decay has no effect: the group has only parameters of fewer than two dimensions, "
                    "which never decay. Leave the key out.");
  }
  return absl::OkStatus();
}

std::string HowItIsTrained(const OptimizerConfig& optimizer, const Freezing& freezing, const std::string& name) {
  if (freezing.IsFrozen(name)) return "frozen";
  const int group = GroupOf(optimizer, name);
  return group == 0 ? "trained" : absl::StrCat("groups[", group - 1, "]");
}

}  // namespace

Freezing FreezingOf(const Config& config, const Network& network) {
  return {network, Strings(config.train().freeze().begin(), config.train().freeze().end())};
}

absl::Status CheckFineTuning(const Config& config, const Network& network) {
  const TrainConfig& train = config.train();
  if (train.init_from().empty() && (train.init_partial() || train.init_weights() != TrainConfig::ema_or_live)) {
    return BadInput(train.init_partial() ? "train.init_partial" : "train.init_weights",
                    " needs train.init_from. Give the run to start from, or leave the key out.");
  }
  const Freezing freezing = FreezingOf(config, network);
  if (!train.freeze().empty()) {
    RETURN_IF_ERROR(CheckPatternsOf("train.freeze", {train.freeze().begin(), train.freeze().end()}, network));
    if (freezing.count() == network.ParameterCount()) {
      return BadInput("train.freeze freezes every parameter, so nothing would be trained. Add a pattern such as '!",
                      network.Parameters().back().name, "' for those to train. ", kHowToList);
    }
  }
  for (int i = 0; i < config.optimizer().groups_size(); ++i)
    RETURN_IF_ERROR(CheckGroup(config.optimizer(), i, network, freezing));
  return absl::OkStatus();
}

std::string DescribeTrainedParameters(const Config& config, const Network& network) {
  const int64_t frozen = FreezingOf(config, network).count();
  const std::string trained = absl::StrCat(WithCommas(network.ParameterCount() - frozen), " parameters");
  return frozen == 0 ? trained : absl::StrCat(trained, " (", WithCommas(frozen), " more are frozen)");
}

std::string ListParameters(const Config& config, const Network& network) {
  const Freezing freezing = FreezingOf(config, network);
  int width = 0;
  for (const NamedParameter& named : network.Parameters()) width = std::max(width, static_cast<int>(named.name.size()));
  std::string text;
  for (const auto& [name, parameter] : network.Parameters()) {
    const std::string shape = absl::StrCat("[", absl::StrJoin(parameter->shape, ", "), "]");
    absl::StrAppendFormat(&text, "%-*s  %-20s %12s  %s\n", width, name, shape, WithCommas(parameter->size()),
                          HowItIsTrained(config.optimizer(), freezing, name));
  }
  return text;
}

}  // namespace dalle2
