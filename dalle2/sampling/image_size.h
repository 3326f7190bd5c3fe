// Generating at another size than the stages were trained on. All stages are scaled alike, so that each upsampler
// enlarges by the factor that it learned.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {

// "WxH", or one number for a square.
absl::StatusOr<ImageSize> ParseImageSize(std::string_view text);

// Whether the cascade can generate final images of this size. The error names the sizes that it can.
absl::Status CheckImageSize(const Cascade& cascade, const ImageSize& size);

// What a square of `trained_side` pixels in the cascade becomes, if the final images have this size.
ImageSize ScaledSize(const Cascade& cascade, const ImageSize& final_size, int64_t trained_side);

}  // namespace dalle2
