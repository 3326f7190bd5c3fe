#include "dalle2/data/shapes.h"

#include <array>
#include <cmath>
#include <numbers>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

struct Size {
  const char* name;
  double radius;  // The image's shorter side is 1.
};
struct Colour {
  const char* name;
  std::array<int, 3> rgb;
};
struct Outline {
  const char* name;
  bool (*contains)(double x, double y);  // Around the origin, in radii, with y downwards.
};

constexpr std::array kSizes = {Size{"small", 0.29}, Size{"large", 0.43}};
constexpr std::array kColours = {Colour{"red", {230, 40, 40}},     Colour{"green", {40, 200, 60}},
                                 Colour{"blue", {50, 90, 240}},    Colour{"yellow", {240, 220, 40}},
                                 Colour{"purple", {180, 60, 220}}, Colour{"white", {240, 240, 240}}};
constexpr std::array kOutlines = {
    Outline{"circle", [](double x, double y) { return x * x + y * y < 1; }},
    Outline{"square", [](double x, double y) { return std::max(std::abs(x), std::abs(y)) < 0.9; }},
    Outline{"triangle", [](double x, double y) { return y < 1 && 2 * std::abs(x) < y + 1; }},
    Outline{"cross",
            [](double x, double y) {
              return std::max(std::abs(x), std::abs(y)) < 1 && std::min(std::abs(x), std::abs(y)) < 0.3;
            }},
};
constexpr int64_t kKinds = kSizes.size() * kColours.size() * kOutlines.size();
constexpr int64_t kEmbedDim = kSizes.size() + kColours.size() + kOutlines.size();
constexpr int kShards = 4;
constexpr int64_t kShardRows = 20 * kKinds;
// Width and height. Without `mixed`, all images have the first.
constexpr std::array<std::pair<int, int>, 3> kCanvases = {{{64, 64}, {78, 52}, {52, 78}}};
constexpr int kBackground = 24;

struct Kind {
  explicit Kind(int64_t index)
      : size(index / kOutlines.size() % kSizes.size()),
        colour(index / kOutlines.size() / kSizes.size() % kColours.size()),
        outline(index % kOutlines.size()) {}

  std::string Caption() const {
    return absl::StrFormat("a %s %s %s", kSizes[size].name, kColours[colour].name, kOutlines[outline].name);
  }

  size_t size;
  size_t colour;
  size_t outline;
};

// Row i is of kind i.
std::string EncodeEmbeddings(int64_t rows) {
  std::vector<float> values(rows * kEmbedDim);
  for (int64_t row = 0; row < rows; ++row) {
    const Kind kind(row);
    for (const size_t column :
         {kind.size, kSizes.size() + kind.colour, kSizes.size() + kColours.size() + kind.outline}) {
      values[row * kEmbedDim + column] = std::numbers::inv_sqrt3_v<float>;
    }
  }
  return EncodeNpy(std::array{rows, kEmbedDim}, values);
}

Image Draw(const Kind& kind, int width, int height, uint64_t seed) {
  const int side = std::min(width, height);
  const auto centre = [&](std::string_view axis, int length) {
    return 0.5 * length / side + 0.1 * (UnitInterval(Hash(seed, axis)) - 0.5);
  };
  const double centre_x = centre("x", width);
  const double centre_y = centre("y", height);
  const double radius = kSizes[kind.size].radius;
  Image image = {width, height, 3, std::vector<uint8_t>(size_t{3} * width * height, kBackground)};
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      if (kOutlines[kind.outline].contains(((x + 0.5) / side - centre_x) / radius,
                                           ((y + 0.5) / side - centre_y) / radius)) {
        std::ranges::copy(kColours[kind.colour].rgb, &image.pixels[3 * (y * width + x)]);
      }
    }
  }
  return image;
}

// A file that is there already is from a start that was killed, or is the user's own.
absl::Status WriteOwnFile(const Path& path, std::string_view contents) {
  if (!Exists(path) || ReadFile(path).value_or("") == contents) return WriteFileAtomically(path, contents);
  return BadInput("builtin:shapes would write over ", path.string(), ". Give another --output_dir.");
}

}  // namespace

absl::Status WriteShapes(const Path& folder, bool with_embeddings, bool mixed) {
  if (Exists(folder / "kinds.txt")) return absl::OkStatus();  // It is written last.
  RETURN_IF_ERROR(MakeFolders(folder));
  for (int shard = 0; shard < kShards; ++shard) {
    std::vector<std::pair<std::string, std::string>> members;
    for (int64_t row = 0; row < kShardRows; ++row) {
      const std::string key = absl::StrFormat("%05d%04d", shard, row);
      // Each round of all kinds takes the next canvas.
      const auto [width, height] = kCanvases[mixed ? (shard * kShardRows + row) / kKinds % kCanvases.size() : 0];
      members.emplace_back(key + ".jpg", EncodeJpeg(Draw(Kind(row), width, height, Hash(shard, row)), 95));
      members.emplace_back(key + ".txt", Kind(row).Caption());
    }
    RETURN_IF_ERROR(WriteOwnFile(folder / absl::StrFormat("%05d.tar", shard), EncodeTar(members)));
    if (!with_embeddings) continue;
    RETURN_IF_ERROR(WriteOwnFile(folder / absl::StrFormat("img_emb_%05d.npy", shard), EncodeEmbeddings(kShardRows)));
  }
  if (with_embeddings) RETURN_IF_ERROR(WriteOwnFile(folder / "kinds.npy", EncodeEmbeddings(kKinds)));
  std::string captions;
  for (int64_t index = 0; index < kKinds; ++index) absl::StrAppend(&captions, Kind(index).Caption(), "\n");
  return WriteFileAtomically(folder / "kinds.txt", captions);
}

}  // namespace dalle2
