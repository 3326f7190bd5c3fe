#include "dalle2/sampling/input_files.h"

#include <functional>
#include <span>

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/transform.h"
#include "dalle2/io/formats/npy.h"

namespace dalle2 {
namespace {

// Writes an image's pixels into uint8 [1, height, width, channels].
using Fit = std::function<absl::Status(const EncodedImage& image, const at::Tensor& pixels)>;

absl::StatusOr<at::Tensor> ReadFitted(std::string_view flag, const Path& path, int channels, const ImageSize& size,
                                      const Fit& fit) {
  const absl::StatusOr<std::string> bytes = ReadFile(path);
  RETURN_IF_ERROR(At(flag, bytes.status()));
  const at::Tensor pixels = at::empty({1, size.height, size.width, channels}, at::kByte);
  const absl::StatusOr<EncodedImage> image = EncodedImage::Open(*bytes);
  const absl::Status status = image.ok() ? fit(*image, pixels) : image.status();
  if (!status.ok()) return BadInput(flag, ": ", path.string(), ": ", status.message(), ".");
  return ToModelInput({{keys::kImage, pixels}}, at::kCPU).at(keys::kImage);
}

// The largest centred box of the shape of `pixels`, resized as the loader resizes its squares.
absl::Status FitCentre(const EncodedImage& image, const at::Tensor& pixels) {
  const int64_t height = pixels.size(1);
  const int64_t width = pixels.size(2);
  const int64_t channels = pixels.size(3);
  const auto box_width = static_cast<int>(std::clamp<int64_t>(image.height() * width / height, 1, image.width()));
  const auto box_height = static_cast<int>(std::clamp<int64_t>(image.width() * height / width, 1, image.height()));
  const Box box = {(image.width() - box_width) / 2, (image.height() - box_height) / 2, box_width, box_height};
  ASSIGN_OR_RETURN(Image decoded,
                   image.Decode(box, static_cast<int>(std::min(width, height)), /*with_alpha=*/channels == 4));
  if (channels == 1) decoded = ToGrey(decoded);
  const at::Tensor whole =
      at::from_blob(decoded.pixels.data(), {1, decoded.height, decoded.width, channels}, at::kByte);
  const at::Tensor resized = at::_upsample_bilinear2d_aa(whole.permute({0, 3, 1, 2}), {height, width}, false);
  pixels.copy_(resized.permute({0, 2, 3, 1}));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<at::Tensor> ReadRows(std::string_view flag, const Path& path, const std::vector<int64_t>& row_shape) {
  absl::StatusOr<NpyArray> array = ReadNpy(path);
  RETURN_IF_ERROR(At(flag, array.status()));
  std::vector<int64_t> shape = array->shape;
  if (shape.size() == row_shape.size()) shape.insert(shape.begin(), 1);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (shape.empty() || array->values.empty() || !std::ranges::equal(std::span(shape).subspan(1), row_shape, fits)) {
    return BadInput(flag, ": ", path.string(), " has shape ", FormatShape(array->shape),
                    ", and this model needs rows of ", absl::StrReplaceAll(FormatShape(row_shape), {{"-1", "tokens"}}),
                    ".");
  }
  at::Tensor rows = at::from_blob(array->values.data(), shape).clone();
  if (const at::Tensor bad = ~rows.isfinite().flatten(1).all(1); bad.any().item<bool>()) {
    return BadInput(flag, ": row ", bad.nonzero()[0].item<int64_t>(), " of ", path.string(),
                    " is not finite. Remove it.");
  }
  return rows;
}

absl::StatusOr<at::Tensor> ReadImage(std::string_view flag, const Path& path, int channels, const ImageSize& size) {
  if (path.extension() == ".npy") return ReadRows(flag, path, {channels, size.height, size.width});
  return ReadFitted(flag, path, channels, size, FitCentre);
}

absl::StatusOr<at::Tensor> ReadImageForClip(std::string_view flag, const Path& path, int side) {
  return ReadFitted(flag, path, 3, {side, side}, [side](const EncodedImage& image, const at::Tensor& pixels) {
    return FitForClip(image, side, pixels.data_ptr<uint8_t>());
  });
}

}  // namespace dalle2
