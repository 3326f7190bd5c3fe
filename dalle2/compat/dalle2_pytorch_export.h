// What the exports of decoders and of priors share: the choice of a version of DALLE2-pytorch, and that version's
// names.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/compat/export_plan.h"
#include "dalle2/compat/python_weights.h"

namespace dalle2 {

// How one version's model differs from ours, as sentences' parts.
struct Misfit {
  std::vector<std::string> in_network;   // That version cannot be used.
  std::vector<std::string> in_settings;  // It can, and trains or samples in another way.
};

// Sets the plan's version, and returns it. It is the newest that has no misfit, or else the newest that has none in its
// network.
Version ChooseVersion(const std::function<Misfit(const Version&)>& misfit_of, ExportPlan& plan);

// Adds the keys in which `theirs` differs from `ours`. Those of samplers and of dropped conditions are settings.
void AddDifferences(const Config& ours, const Config& theirs, Misfit& misfit);

// Removes a key that Python's classes have only from the version `since`. Older versions behave as with the value
// `older`, and the plan gets a warning if the section had another. With null it never does.
void RemoveIfNewer(const std::string& key, const Version& since, const Json& older, Json& section, ExportPlan& plan);

// Adds an obstacle for each key of the config's `section` with which Python would sample wrongly, and a warning for
// each that only its training lacks.
void AddMissingRecipes(const std::string& section, const DiffusionConfig& diffusion, ExportPlan& plan);

// The `clip` section of the config for what encoder.clip names. It is null, with a warning, if Python has no name for
// it.
Json ClipSection(std::string_view name, ExportPlan& plan);

// One network's part of a state_dict, with zeros for what only Python has.
TensorMap StateDictAs(const PythonNames& names, const TensorMap& weights);

}  // namespace dalle2
