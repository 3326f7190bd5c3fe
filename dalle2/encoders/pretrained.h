// What the frozen models share.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/transport/hub.h"

namespace dalle2 {

// Whether `name` has the form OWNER/NAME, and is neither a stage nor a path that exists.
bool IsOnHub(std::string_view name);

// With the encoder section's settings.
Hub HubOf(const EncoderConfig& encoder);

// The folder that the config's `key` means by `name`: a stage, a path, or OWNER/NAME on the hub, which is downloaded.
// `others` says what else it may be.
absl::StatusOr<Path> FindPretrained(std::string_view key, std::string_view name, const EncoderConfig& encoder,
                                    const Path& run_folder, const FileChoice& choose, std::string_view others = "");

// A name that is a path is made absolute.
FrozenModel Identity(std::string_view kind, std::string_view name, uint64_t fingerprint);

}  // namespace dalle2
