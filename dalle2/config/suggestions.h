// What the user may have meant by a key that does not exist: a slip of the finger, the right name in the wrong section,
// or the name that other trainers have for it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "google/protobuf/message.h"

namespace dalle2 {

// " Did you mean KEY?", or "" if no key is near. `configs` are messages of one type, such as the stages of a recipe. If
// they have chosen among the sections of a oneof, as a config chooses its model, no other section's key is suggested.
// A command that takes only some keys says which with `takes`.
std::string SuggestKey(std::string_view key, const std::vector<const google::protobuf::Message*>& configs,
                       const std::function<bool(std::string_view key)>& takes = nullptr);

// SuggestKey spells a key as an override does, as in data.sources[0].weight. A config file has no indices.
std::string SuggestKeyInFile(std::string_view key, const std::vector<const google::protobuf::Message*>& configs);

// The same among plain names, such as the keys of one section of a JSON config.
std::string SuggestName(std::string_view name, const std::vector<std::string>& known);

}  // namespace dalle2
