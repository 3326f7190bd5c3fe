// The files of a repository on the Hugging Face hub: hf://datasets/OWNER/NAME[@REVISION]/PATH.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

struct HubEntry {
  std::string path;  // From the repository's root.
  bool is_folder = false;
  int64_t bytes = 0;
  std::string digest;  // SHA-256 for a large file. Otherwise Git's SHA-1.
};

// All pages of an answer of the hub's `tree` API.
absl::StatusOr<std::vector<HubEntry>> GetHubTree(const Url& api, const Request& request);

// The hf:// name of a data set's file, if `url` is its address on the hub. Unlike the address, that can be listed.
std::optional<Url> AsHubUrl(const Url& url, const Hub& hub);

}  // namespace dalle2
