#include "dalle2/compat/hparams.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/config/fields.h"

namespace dalle2 {

std::string AsOverride(const Pickled& value, int depth) {
  if (value.kind == Pickled::Kind::kInteger) return absl::StrCat(value.integer);
  if (value.kind == Pickled::Kind::kReal) return absl::StrFormat("%.17g", value.real);
  if (value.kind != Pickled::Kind::kList || depth > 0) return value.text;
  return absl::StrJoin(value.items, ",", [](std::string* out, const Pickled* item) { *out += AsOverride(*item, 1); });
}

Config ScriptDefaults(std::string_view own) {
  Config config;
  CHECK_EQ(ParseText(absl::StrCat("ema { enabled: false } ", own), "", config), absl::OkStatus());
  config.mutable_train()->set_epochs(20);
  config.mutable_optimizer()->set_weight_decay(0);
  config.mutable_optimizer()->set_beta2(0.999);
  return config;
}

}  // namespace dalle2
