#include "dalle2/encoders/pretrained.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"

namespace dalle2 {

bool IsOnHub(std::string_view name) {
  if (name.starts_with("stage:") || Exists(name)) return false;
  absl::ConsumePrefix(&name, "hf-hub:");
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/-_.", c); };
  return std::ranges::count(name, '/') == 1 && absl::ascii_isalnum(name[0]) && !name.starts_with("ViT-") &&
         std::ranges::all_of(name, is_plain);
}

Hub HubOf(const EncoderConfig& encoder) {
  Hub hub = Hub::FromEnvironment(CurrentEnvironment());
  hub.offline = hub.offline || encoder.offline();
  if (encoder.has_cache_dir()) hub.cache = encoder.cache_dir();
  return hub;
}

absl::StatusOr<Path> FindPretrained(std::string_view key, std::string_view name, const EncoderConfig& encoder,
                                    const Path& run_folder, const FileChoice& choose, std::string_view others) {
  Path local = ResolveStage(name, run_folder);
  if (name.starts_with("stage:") || Exists(local)) return local;
  const bool is_on_hub = IsOnHub(name);
  absl::ConsumePrefix(&name, "hf-hub:");
  if (!is_on_hub)
    return BadInput(key, ": there is no ", name, ". Give its folder, or OWNER/NAME on the Hugging Face hub", others,
                    ".");
  absl::StatusOr<Path> folder = FetchModel(HubOf(encoder), std::string(name), choose);
  RETURN_IF_ERROR(At(absl::StrCat(key, " is no folder here, so it is looked for on the hub"), folder.status()));
  return folder;
}

FrozenModel Identity(std::string_view kind, std::string_view name, uint64_t fingerprint) {
  FrozenModel model;
  model.set_kind(kind);
  model.set_source(Exists(name) ? std::filesystem::absolute(name).lexically_normal().string() : std::string(name));
  model.set_fingerprint(fingerprint);
  return model;
}

}  // namespace dalle2
