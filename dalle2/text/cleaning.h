// What CLIP does to a caption before it is tokenised.
#pragma once

#include <string>
#include <string_view>

namespace dalle2 {

// Undoes HTML escapes, and UTF-8 that was read as Windows-1252 or Latin-1. Makes quotes, ligatures and wide letters
// plain, drops control characters, composes accents, makes each run of white space one space, and lowers the case.
//
// The original does its repairs with ftfy, which also knows UTF-8 that was read in rarer code pages or has lost bytes.
std::u32string CleanCaption(std::string_view utf8);

}  // namespace dalle2
