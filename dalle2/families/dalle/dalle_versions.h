// The versions of DALLE-pytorch whose transformer computes what ours does. That depends on the options that a model
// uses. tools/peer/compare_versions.py finds the ranges by running each release.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/compat/version.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

inline constexpr Version kNewestDalle = {1, 6, 6};

// What the names in a file's `weights` show. Python's wrappers each add a level to them.
struct DalleKeys {
  static DalleKeys Of(const Pickled& weights);

  // The file's name for one of our parameters.
  std::string NameOf(const DalleConfig& config, const std::string& ours) const;

  bool shift_tokens = false;
  bool rotary_emb = false;
  bool cache_wrappers = false;  // From 1.4.0 on.
  bool shifted_logits = false;  // From 0.12.1 to 0.12.4, `to_logits` began with a layer that has no parameters.
};

// Finds the version from `saved_by`, else from the file's stamp, else from its keys. An error says why that version's
// model of `config` is not ours, or that the file leaves it open. `config` is that of the file's hparams.
absl::Status CheckDalleVersion(const TorchFile& file, const DalleConfig& config, const std::optional<Version>& saved_by,
                               std::vector<std::string>& notes);

}  // namespace dalle2
