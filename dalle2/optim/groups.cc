#include "dalle2/optim/groups.h"

#include "dalle2/nn/patterns.h"

namespace dalle2 {

int GroupOf(const OptimizerConfig& config, const std::string& parameter) {
  for (int i = 0; i < config.groups_size(); ++i) {
    const auto& patterns = config.groups(i).parameters();
    if (Selects({patterns.begin(), patterns.end()}, parameter)) return i + 1;
  }
  return 0;
}

GroupSettings SettingsOf(const OptimizerConfig& config, int group) {
  if (group == 0) return {1, config.weight_decay()};
  const OptimizerConfig::Group& given = config.groups(group - 1);
  return {given.lr_scale(), given.has_weight_decay() ? given.weight_decay() : config.weight_decay()};
}

}  // namespace dalle2
