// Pretrained models from the Hugging Face hub. The cache has the layout of the hub's own clients, so they share it.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/hub_settings.h"

namespace dalle2 {

// From the names of a model's files to those that are needed. None if they are not enough.
using FileChoice = std::function<std::vector<std::string>(const std::set<std::string>& names)>;

// A folder with the chosen files of the model OWNER/NAME. A model in the cache stays at its commit, so a run does not
// change when the model does. One process downloads and verifies what is missing while the others wait.
absl::StatusOr<Path> FetchModel(const Hub& hub, const std::string& model, const FileChoice& choose);

// One file of a model.
struct HubFileName {
  // From an address such as https://huggingface.co/OWNER/NAME/resolve/main/PATH, on that host or at the hub's endpoint.
  // The addresses with raw or blob in place of resolve name the same file.
  static std::optional<HubFileName> Of(std::string_view url, const Hub& hub);

  // OWNER/NAME/PATH, for messages.
  std::string Shown() const;
  bool operator==(const HubFileName&) const = default;

  std::string model;     // OWNER/NAME
  std::string revision;  // A branch, a tag or a commit.
  std::string path;      // From the repository's root.
};

// The file in the cache. It is downloaded as FetchModel's files are, at the commit that the cache has if it can be.
absl::StatusOr<Path> FetchFile(const Hub& hub, const HubFileName& file);

// Whether `copy` has the checksum that the hub gives for the file now. An error says why the hub could not be asked.
absl::StatusOr<bool> IsCopyOf(const Hub& hub, const HubFileName& file, const Path& copy);

}  // namespace dalle2
