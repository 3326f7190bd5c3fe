#include "dalle2/tracking/pictures.h"

#include "dalle2/base/status.h"
#include "dalle2/io/image/image.h"
#include "dalle2/tracking/label.h"

namespace dalle2 {
namespace {

// [rows, columns, channels, height, width], with the last row filled up with white.
at::Tensor InRows(const at::Tensor& pictures, int64_t columns) {
  const int64_t missing = (columns - pictures.size(0) % columns) % columns;
  return at::constant_pad_nd(pictures, {0, 0, 0, 0, 0, 0, 0, missing}, 1).unflatten(0, {-1, columns});
}

at::Tensor Enlarged(const at::Tensor& pictures, int64_t least_side) {
  const int64_t zoom = (least_side + pictures.size(3) - 1) / pictures.size(3);
  return pictures.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3);
}

}  // namespace

absl::Status WritePicture(const Path& path, const at::Tensor& picture,
                          const std::map<std::string, std::string>& notes) {
  const at::Tensor bytes =
      (picture.nan_to_num().clamp(0, 1) * 255).round().to(at::kByte).permute({1, 2, 0}).contiguous();
  const uint8_t* data = bytes.data_ptr<uint8_t>();
  const Image image = {static_cast<int>(bytes.size(1)),
                       static_cast<int>(bytes.size(0)),
                       static_cast<int>(bytes.size(2)),
                       {data, data + bytes.numel()}};
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteFileAtomically(path, EncodePng(image, notes));
}

at::Tensor MakeGrid(const at::Tensor& pictures, int64_t columns) {
  constexpr int64_t kBorder = 2;
  const at::Tensor cells = InRows(at::constant_pad_nd(Enlarged(pictures, 64), {kBorder, 0, kBorder, 0}, 1), columns);
  return at::constant_pad_nd(cells.permute({2, 0, 3, 1, 4}).flatten(3, 4).flatten(1, 2), {0, kBorder, 0, kBorder}, 1);
}

at::Tensor MakeLabelledGrid(const at::Tensor& pictures, const std::vector<std::string>& labels, int64_t columns) {
  const at::Tensor large = Enlarged(pictures, 96);
  Tensors strips;
  for (const std::string& label : labels) {
    strips.push_back(DrawLabel(label, large.size(3)).repeat({large.size(1), 1, 1}));
    strips.back().slice(0, 3).fill_(1);  // Opaque.
  }
  return MakeGrid(at::cat({large, at::stack(strips)}, 2), columns);
}

at::Tensor MakeComparisonGrid(const at::Tensor& real, const at::Tensor& drawn) {
  const int64_t columns = std::min<int64_t>(real.size(0), 12);
  return MakeGrid(at::stack({InRows(real, columns), InRows(drawn, columns)}, 1).flatten(0, 2), columns);
}

}  // namespace dalle2
