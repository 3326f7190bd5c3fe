#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kDemoName = "demo_dalle2";

// The text of a config file or of a site profile. A relative name that is not there is also looked for among those that
// are built into the program, so that configs/NAME works in the image too.
absl::StatusOr<std::string> ReadConfigText(const Path& file);

// Reads Protobuf text or a DALLE2-pytorch JSON config, known by its content, and applies the overrides. An empty path
// is the demo. Adds a line to `notes` for each JSON key that has no effect.
absl::StatusOr<Config> LoadConfig(const Path& file, const std::vector<std::string>& overrides,
                                  std::vector<std::string>& notes);

// Where a run goes if the user does not say: runs/NAME, after the config.
Path DefaultRunFolder(const Path& file);

}  // namespace dalle2
