// Data that is compiled into the program, so that it needs no files and no network.
#pragma once

#include <string_view>

namespace dalle2 {

// The merges of OpenAI's CLIP tokenizer, one pair a line (MIT licence).
std::string_view ClipMerges();

// HTML5's named characters, as NAME \0 TEXT \0. A name holds its semicolon, if it needs one.
std::string_view HtmlEntities();

// DejaVu Sans, as TrueType.
std::string_view LabelFont();

}  // namespace dalle2
