// Defaults and rules of UnetConfig that its schema cannot state.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// `config` with every default written out and every list "for each level" at full length.
// An error's message starts with the field's name.
absl::StatusOr<UnetConfig> ResolveUnet(UnetConfig config);

// The picture's side must be a multiple of this.
int64_t SizeMultiple(const UnetConfig& resolved);

// The channels of each convolution of a cross-embedding, smallest kernel first: a half, a quarter, ... and the rest.
std::vector<int64_t> CrossEmbedWidths(int64_t channels, int kernels);

}  // namespace dalle2
