#include "dalle2/checkpoint/frozen.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status MergeFrozen(const std::vector<FrozenModel>& more, std::string_view more_as, std::string_view known_as,
                         std::vector<FrozenModel>& known) {
  const auto name = [](const FrozenModel& model) {
    return absl::StrFormat("%s %s (fingerprint %016x)", model.kind(), model.source(), model.fingerprint());
  };
  for (const FrozenModel& model : more) {
    const auto same_kind = std::ranges::find(known, model.kind(), &FrozenModel::kind);
    if (same_kind == known.end()) {
      known.push_back(model);
    } else if (same_kind->fingerprint() != model.fingerprint()) {
      return BadInput(known_as, " the ", name(*same_kind), ", and ", more_as, " another, the ", name(model),
                      ". Their outputs do not mean the same. Use one for both: the encoder section says where it is.");
    }
  }
  return absl::OkStatus();
}

std::vector<FrozenModel> FrozenOf(const Manifest& manifest) {
  return {manifest.frozen().begin(), manifest.frozen().end()};
}

}  // namespace dalle2
