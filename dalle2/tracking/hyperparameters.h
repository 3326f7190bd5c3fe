// A run's config as a flat list of keys and values, for TensorBoard and for the comparison.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct Hyperparameter {
  std::string key;  // Such as "optimizer.lr" or "data.sources[1].weight".
  // A list of values is one string. A section that turns something on by being present is a bool.
  std::variant<bool, double, std::string> value;
  std::string text;     // The value, for people.
  bool is_set = false;  // Otherwise the value is the default.
  // The key is neither set nor has a default in the schema, so the program may derive its value from other keys.
  bool is_blank = false;
};

// The key whose value names the model's section, such as "decoder". Other models' sections are left out.
inline constexpr const char* kModelKey = "model";

// Every key of the run's resolved_config.textproto, in the schema's order, with defaults and without credentials.
absl::StatusOr<std::vector<Hyperparameter>> ReadHyperparameters(const Path& run_folder);

}  // namespace dalle2
