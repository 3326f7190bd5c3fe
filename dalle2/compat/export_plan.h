// What an export tells Python beside the weights, and what the families share in working that out.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/compat/json_section.h"
#include "dalle2/compat/version.h"
#include "google/protobuf/message.h"

namespace dalle2 {

struct ExportPlan {
  std::string package;             // Its name on PyPI.
  std::optional<Version> version;  // The one to install, unless any will do.
  Json config;                     // Python builds its model from it.
  // Sentences on why Python cannot load the model, or computes something else with it. They stop the export.
  std::vector<std::string> obstacles;
  // Sentences on what the caller must see to in Python, and on settings that the config cannot hold.
  std::vector<std::string> warnings;
};

// The message's numbers, booleans, enums and lists of those, under their own names and with their defaults.
Json FieldsAsJson(const google::protobuf::Message& message, const std::set<std::string_view>& left_out);

// Each of these takes an object for each stage of a cascade, and returns one for Python's model of the whole cascade.

// Each key has a list, with a value for each stage.
Json ListsByKey(const std::vector<Json>& stages);
// Each key has its first value. `differences` gets a sentence for each key that has another value in a later stage.
Json FirstByKey(const std::vector<Json>& stages, std::vector<std::string>& differences);

}  // namespace dalle2
