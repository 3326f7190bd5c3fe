// What can be done to any config message from its schema alone: parse, override, check bounds and compare.
// Rules that tie several fields together belong to the code that uses those fields.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace dalle2 {

// Parses Protobuf text. An error names `source`, the line and, for an unknown key, the nearest known one.
absl::Status ParseText(std::string_view text, std::string_view source, google::protobuf::Message& message);

std::string PrintText(const google::protobuf::Message& message);

// An error if there is no field `key`, a dotted path. It suggests a key that one of the configs' models has.
absl::Status CheckKey(std::string_view key, const std::vector<const google::protobuf::Message*>& configs);

// Sets the field `key`. A string is taken as it is, a list is "1,2" or "[1, 2]" (see string_list.h for strings) and
// replaces the old list, a message is "{...}", and an empty value returns the field to its default. A key may name an
// element of a list of sections, as in data.sources[1].weight.
absl::Status SetField(std::string_view key, std::string_view value, google::protobuf::Message& message);

// Applies each "key=value".
absl::Status ApplyOverrides(const std::vector<std::string>& overrides, google::protobuf::Message& message);

// Whether the key of this "key=value", or a section that holds it, has a bool option of options.proto, such as
// "for_sample".
bool KeyHasOption(std::string_view text, const google::protobuf::Descriptor& type, std::string_view option);

// Replaces each field that is marked is_url.
void RewriteUrls(google::protobuf::Message& message, const std::function<std::string(std::string_view)>& rewrite);

// Checks that each number that is set is finite, and within the bounds of options.proto.
absl::Status CheckBounds(const google::protobuf::Message& message);

// "key: A, now B" for each field whose value differs and that is not marked may_change. A field that is left unset
// equals one that is set to its default.
std::vector<std::string> LastingDifferences(const google::protobuf::Message& before,
                                            const google::protobuf::Message& now);

}  // namespace dalle2
