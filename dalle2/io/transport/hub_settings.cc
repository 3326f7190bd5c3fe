#include "dalle2/io/transport/hub_settings.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace dalle2 {

Hub Hub::FromEnvironment(const Environment& environment) {
  const auto first_of = [&](std::initializer_list<const char*> names, const std::string& usual) {
    for (const char* name : names) {
      if (std::string value = Lookup(environment, name); !value.empty()) return value;
    }
    return usual;
  };
  // Job scripts and containers often set these paths with no shell to expand the tilde.
  const auto expanded = [&](const std::string& path) {
    return Path(path == "~" || path.starts_with("~/") ? Lookup(environment, "HOME") + path.substr(1) : path);
  };
  const Path home = expanded(first_of({"HF_HOME"}, CacheHome(environment) + "/huggingface"));
  const std::string saved_token = ReadFile(expanded(first_of({"HF_TOKEN_PATH"}, home / "token"))).value_or("");
  const std::string offline = absl::AsciiStrToLower(first_of({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}, ""));
  return {
      .endpoint = std::string(absl::StripSuffix(first_of({"HF_ENDPOINT"}, "https://huggingface.co"), "/")),
      .cache = expanded(first_of({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub")),
      .token = std::string(absl::StripAsciiWhitespace(first_of({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}, saved_token))),
      .offline = offline == "1" || offline == "true" || offline == "on" || offline == "yes"};
}

}  // namespace dalle2
