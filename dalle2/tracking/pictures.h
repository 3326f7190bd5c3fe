// Tensors as PNG files. Images are [count, 1, 3 or 4, height, width] in [0, 1], on the host.
#pragma once

#include "absl/status/status.h"
#include "dalle2/base/torch.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// One image, [channels, height, width]. The notes go into the PNG's metadata.
absl::Status WritePicture(const Path& path, const at::Tensor& picture,
                          const std::map<std::string, std::string>& notes = {});

// Rows of `columns` images with a white border, as one image. Small ones are enlarged by a whole factor.
at::Tensor MakeGrid(const at::Tensor& pictures, int64_t columns);

// The same, with a label under each image.
at::Tensor MakeLabelledGrid(const at::Tensor& pictures, const std::vector<std::string>& labels, int64_t columns);

// What a run shows of its model. Either half may be missing.
struct SampleGrid {
  at::Tensor real;
  at::Tensor generated;               // One for each real image.
  std::vector<std::string> captions;  // One for each real image, or none.

  at::Tensor prompted;
  std::vector<std::string> prompts;  // One for each prompted image.
};

// Rows of real images, each above a row of the generated ones, and then the prompted images with labels. The file also
// has the note of grid_cells.h.
absl::Status WriteSampleGrid(const Path& path, const SampleGrid& grid);

}  // namespace dalle2
