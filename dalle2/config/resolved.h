// The text of resolved_config.textproto: the config as it was given, and in comments the values that the run derived
// from it. A derived value such as init_dim must not be a key, or it would stay behind when the file is used with
// another dim.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace dalle2 {

// ParseText of the result gives `given`.
std::string PrintResolved(const google::protobuf::Message& given, const google::protobuf::Message& resolved);

// Gives `resolved` back. Older files, which have the derived values as keys, are read too.
absl::Status ParseResolved(std::string_view text, std::string_view source, google::protobuf::Message& resolved);

// Takes out of `config`, which is one of that run's checkpoints', each value that the file says was derived.
absl::Status RemoveDerived(std::string_view text, std::string_view source, google::protobuf::Message& config);

}  // namespace dalle2
