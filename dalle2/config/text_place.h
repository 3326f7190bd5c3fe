// Finds the section of a config file in which Protobuf's parser stopped. Its errors name only the section's type, which
// several models may share.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "google/protobuf/message.h"

namespace dalle2 {

struct TextPlace {
  std::string prefix;  // Of the keys there, such as "decoder.unet.". In a recipe it starts at the stage's config.
  const google::protobuf::Descriptor* section = nullptr;
  std::vector<const google::protobuf::Message*> configs;  // The configs that a key there applies to, within `whole`.
};

// `line` and `column` count from 1. `whole` is what `text` holds if its unknown keys are left out.
TextPlace FindPlace(std::string_view text, int line, int column, const google::protobuf::Message& whole);

}  // namespace dalle2
