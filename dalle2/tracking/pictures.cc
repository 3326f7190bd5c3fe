#include "dalle2/tracking/pictures.h"

#include "dalle2/base/status.h"
#include "dalle2/io/image/image.h"
#include "dalle2/io/subfolder.h"
#include "dalle2/tracking/grid_cells.h"
#include "dalle2/tracking/label.h"

namespace dalle2 {
namespace {

constexpr int64_t kBorder = 2;

// [rows, columns, channels, height, width], with the last row filled up with white.
at::Tensor InRows(const at::Tensor& pictures, int64_t columns) {
  const int64_t missing = (columns - pictures.size(0) % columns) % columns;
  return at::constant_pad_nd(pictures, {0, 0, 0, 0, 0, 0, 0, missing}, 1).unflatten(0, {-1, columns});
}

at::Tensor Enlarged(const at::Tensor& pictures, int64_t least_side) {
  const int64_t zoom = (least_side + pictures.size(3) - 1) / pictures.size(3);
  return pictures.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3);
}

// Each adds where its images are to `cells`.

at::Tensor ComparisonPart(const SampleGrid& grid, std::vector<GridCell>& cells) {
  const int64_t columns = std::min<int64_t>(grid.real.size(0), 12);
  at::Tensor part =
      MakeGrid(at::stack({InRows(grid.real, columns), InRows(grid.generated, columns)}, 1).flatten(0, 2), columns);
  const int64_t pitch = (part.size(2) - kBorder) / columns;
  for (int64_t i = 0; i < grid.real.size(0); ++i) {
    const GridCell::Square real = {kBorder + i % columns * pitch, kBorder + i / columns * 2 * pitch, pitch - kBorder};
    cells.push_back({grid.captions.empty() ? "" : grid.captions[i], real, {real.left, real.top + pitch, real.side}});
  }
  return part;
}

// It will begin `top` pixels down the file.
at::Tensor PromptedPart(const SampleGrid& grid, int64_t top, std::vector<GridCell>& cells) {
  const int64_t count = grid.prompted.size(0);
  const int64_t columns = std::min<int64_t>(count, 8);
  at::Tensor part = MakeLabelledGrid(grid.prompted, grid.prompts, columns);
  const int64_t pitch = (part.size(2) - kBorder) / columns;
  const int64_t row_pitch = (part.size(1) - kBorder) / ((count + columns - 1) / columns);
  for (int64_t i = 0; i < count; ++i) {
    const GridCell::Square square = {kBorder + i % columns * pitch, top + kBorder + i / columns * row_pitch,
                                     pitch - kBorder};
    cells.push_back({grid.prompts[i], std::nullopt, square});
  }
  return part;
}

std::string EncodePicture(const at::Tensor& picture, const std::map<std::string, std::string>& notes) {
  const at::Tensor bytes =
      (picture.nan_to_num().clamp(0, 1) * 255).round().to(at::kByte).permute({1, 2, 0}).contiguous();
  const uint8_t* data = bytes.data_ptr<uint8_t>();
  const Image image = {static_cast<int>(bytes.size(1)),
                       static_cast<int>(bytes.size(0)),
                       static_cast<int>(bytes.size(2)),
                       {data, data + bytes.numel()}};
  return EncodePng(image, notes);
}

}  // namespace

absl::Status WritePicture(const Path& path, const at::Tensor& picture,
                          const std::map<std::string, std::string>& notes) {
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteFileAtomically(path, EncodePicture(picture, notes));
}

at::Tensor MakeGrid(const at::Tensor& pictures, int64_t columns) {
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

absl::Status WriteSampleGrid(const Path& path, const SampleGrid& grid) {
  Tensors parts;
  std::vector<GridCell> cells;
  if (grid.real.defined()) parts.push_back(ComparisonPart(grid, cells));
  if (grid.prompted.defined()) {
    const int64_t top = parts.empty() ? 0 : parts[0].size(1);
    parts.push_back(PromptedPart(grid, top, cells));
  }
  const int64_t width = std::max(parts.front().size(2), parts.back().size(2));
  for (at::Tensor& part : parts) part = at::constant_pad_nd(part, {0, width - part.size(2)}, 1);
  const std::string png = EncodePicture(at::cat(parts, 1), {{kGridCellsNote, EncodeGridCells(cells)}});
  RETURN_IF_ERROR(MakeSubfolder(path.parent_path()));
  return WriteFileAtomically(path, png);
}

}  // namespace dalle2
