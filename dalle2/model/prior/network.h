// The prior's network of DALLE2-pytorch, as a list of blocks.
//
// It reads
//   noisy           [batch, dim]
//   time            [batch]
//   text_embed      [batch, dim]
//   keep_text       [batch], bool           false drops the text: see PriorNetworkConfig.mask_text
//   keep_image      [batch], bool           false puts a learned null in the place of `noisy`
//   text_encodings  [batch, tokens, dim]    if it reads them. An all-zero token is padding.
//   self_cond       [batch, dim]            if self_cond
// and writes
//   output          [batch, dim]
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

Network BuildPriorNetwork(const PriorConfig& config);

}  // namespace dalle2
