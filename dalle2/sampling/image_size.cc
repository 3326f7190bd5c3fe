#include "dalle2/sampling/image_size.h"

#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kLongestSide = 16384;

std::string Shown(const ImageSize& size) { return absl::StrCat(size.width, "x", size.height); }

}  // namespace

absl::StatusOr<ImageSize> ParseImageSize(std::string_view text) {
  const std::vector<std::string_view> sides = absl::StrSplit(text, absl::ByAnyChar("xX"));
  ImageSize size;
  const bool parsed =
      sides.size() <= 2 && absl::SimpleAtoi(sides.front(), &size.width) && absl::SimpleAtoi(sides.back(), &size.height);
  if (parsed && std::min(size.width, size.height) >= 1 && std::max(size.width, size.height) <= kLongestSide)
    return size;
  return BadInput("'", text, "' is not a size. Give WIDTHxHEIGHT, such as 96x64, with sides of 1 to ", kLongestSide,
                  " pixels.");
}

absl::Status CheckImageSize(const Cascade& cascade, const ImageSize& size) {
  if (cascade.decoders.empty()) return BadInput("no stage generates images. Add a decoder, or give no size.");
  const int64_t trained = cascade.decoders.back().size();
  if (size == ImageSize{trained, trained}) return absl::OkStatus();
  // A final side of n pixels is n * side / trained pixels at a stage that was trained on `side`.
  int64_t multiple = 1;
  const auto require = [&](int64_t side, int64_t stage_multiple) {
    const int64_t divisor = stage_multiple * trained;
    multiple = std::lcm(multiple, divisor / std::gcd(side, divisor));
  };
  for (const Cascade::Stage& stage : cascade.decoders) {
    ASSIGN_OR_RETURN(const int64_t stage_multiple, stage.family()->SideMultiple());
    if (stage_multiple == 0) {
      return BadInput("this model generates only the size that it was trained on, ", Shown({trained, trained}),
                      ". Give that, or no size.");
    }
    require(stage.size(), stage_multiple);
    if (stage.from_size() > 0) require(stage.from_size(), 1);
  }
  if (size.width % multiple == 0 && size.height % multiple == 0) return absl::OkStatus();
  const auto below = [&](int64_t side) { return std::max(side / multiple * multiple, multiple); };
  const auto above = [&](int64_t side) { return (side + multiple - 1) / multiple * multiple; };
  const ImageSize smaller = {below(size.width), below(size.height)};
  const ImageSize larger = {above(size.width), above(size.height)};
  return BadInput("these stages cannot generate ", Shown(size), ". Give sides that are multiples of ", multiple,
                  ", such as ", Shown(smaller), smaller == larger ? "" : " or " + Shown(larger), ".");
}

ImageSize ScaledSize(const Cascade& cascade, const ImageSize& final_size, int64_t trained_side) {
  const int64_t trained = cascade.decoders.back().size();
  return {final_size.width * trained_side / trained, final_size.height * trained_side / trained};
}

}  // namespace dalle2
