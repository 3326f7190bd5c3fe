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

// LPIPS's weights of each channel of torchvision's networks, as files of torch.save (BSD licence, Zhang et al.).
std::string_view LpipsOfAlex();
std::string_view LpipsOfVgg();
std::string_view LpipsOfSqueeze();

// The source of follow_wandb.py.
std::string_view WandbScript();

}  // namespace dalle2
