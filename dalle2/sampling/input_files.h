// Reads the arrays and the images that `sample` is given. An error begins with `flag`, which named the file.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/diffusion/sample_options.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// An array of [rows, row_shape...], in which a size of -1 is free. A single row may come without its first dimension.
absl::StatusOr<at::Tensor> ReadRows(std::string_view flag, const Path& path, const std::vector<int64_t>& row_shape);

// The image's centre, resized to [1, channels, height, width] in [0, 1]. A .npy file has such rows, and is not resized.
absl::StatusOr<at::Tensor> ReadImage(std::string_view flag, const Path& path, int channels, const ImageSize& size);

// The image as CLIP's own preprocessing gives it, [1, 3, side, side].
absl::StatusOr<at::Tensor> ReadImageForClip(std::string_view flag, const Path& path, int side);

}  // namespace dalle2
