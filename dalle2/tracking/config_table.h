// The table of the keys in which several runs' configs differ.
#pragma once

#include <string>
#include <vector>

#include "dalle2/tracking/hyperparameters.h"

namespace dalle2 {

struct ConfigColumn {
  std::string heading;  // HTML.
  std::vector<Hyperparameter> config;
};

// A <table> with a row for each key that differs, or "" if none does. A key that is left unset equals one that is set
// to its default. The keys of a model's section are compared only among the runs that train that kind of model.
std::string ConfigTable(const std::vector<ConfigColumn>& columns);

}  // namespace dalle2
