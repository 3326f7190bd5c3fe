// optimizer.groups: parameters with a learning rate and a weight decay of their own. Group 0 has the parameters that no
// group of the config selects, and group i + 1 is optimizer.groups[i].
#pragma once

#include <string>

#include "dalle2/config/config.pb.h"

namespace dalle2 {

inline int GroupCount(const OptimizerConfig& config) { return config.groups_size() + 1; }

int GroupOf(const OptimizerConfig& config, const std::string& parameter);

struct GroupSettings {
  double lr_scale;
  double weight_decay;  // Of its parameters of two dimensions or more.
};
GroupSettings SettingsOf(const OptimizerConfig& config, int group);

}  // namespace dalle2
