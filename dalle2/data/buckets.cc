#include "dalle2/data/buckets.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int kLongestSide = 16384;
constexpr int kMostBuckets = 256;

absl::StatusOr<std::vector<Bucket>> GivenSizes(const DataConfig::Buckets& config) {
  if (config.has_side_multiple() || config.has_max_aspect_ratio()) {
    return BadInput(
        "data.buckets.side_multiple and max_aspect_ratio choose the default sizes, and data.buckets.sizes replaces "
        "those. Give one or the other.");
  }
  std::vector<Bucket> buckets;
  for (const std::string& text : config.sizes()) {
    const std::vector<std::string_view> sides = absl::StrSplit(text, absl::ByAnyChar("xX"));
    Bucket& bucket = buckets.emplace_back();
    const bool parsed =
        sides.size() == 2 && absl::SimpleAtoi(sides[0], &bucket.width) && absl::SimpleAtoi(sides[1], &bucket.height);
    if (!parsed || std::min(bucket.width, bucket.height) < 1 || std::max(bucket.width, bucket.height) > kLongestSide) {
      return BadInput("data.buckets.sizes has '", text, "'. Give WIDTHxHEIGHT, such as 96x64, with sides of 1 to ",
                      kLongestSide, " pixels.");
    }
  }
  return buckets;
}

absl::StatusOr<std::vector<Bucket>> DefaultSizes(const DataConfig::Buckets& config, int image_size) {
  if (!config.has_side_multiple() && image_size % 8 != 0) {
    return BadInput("data.buckets.side_multiple has no default, since data.image_size, ", image_size,
                    ", is no multiple of 8. Set it, or data.buckets.sizes.");
  }
  const int multiple = config.has_side_multiple() ? config.side_multiple() : image_size / 8;
  if (multiple < 1 || image_size % multiple != 0)
    return BadInput("data.buckets.side_multiple is ", multiple, ". It must divide data.image_size, ", image_size, ".");
  std::vector<Bucket> buckets = {{image_size, image_size}};
  for (int shorter = image_size - multiple; shorter > 0; shorter -= multiple) {
    const int longer = image_size * image_size / shorter / multiple * multiple;
    if (longer > config.max_aspect_ratio() * shorter || longer > kLongestSide) break;
    buckets.push_back({longer, shorter});
    buckets.push_back({shorter, longer});
  }
  return buckets;
}

}  // namespace

std::string Bucket::name() const { return absl::StrCat(width, "x", height); }

absl::StatusOr<std::vector<Bucket>> BucketsOf(const DataConfig& config) {
  if (!config.has_buckets()) return std::vector<Bucket>();
  if (!config.has_image_size())
    return BadInput("data.buckets needs data.image_size, which is the side of a square image. Set that too.");
  if (config.random_crop().has_min_ratio() || config.random_crop().has_max_ratio()) {
    return BadInput(
        "with data.buckets, a random crop has its bucket's aspect ratio. Leave out data.random_crop.min_ratio and "
        "max_ratio.");
  }
  const DataConfig::Buckets& section = config.buckets();
  ASSIGN_OR_RETURN(std::vector<Bucket> buckets,
                   section.sizes().empty() ? DefaultSizes(section, config.image_size()) : GivenSizes(section));
  if (std::ssize(buckets) > kMostBuckets) {
    return BadInput("data.buckets has ", buckets.size(), " sizes, and at most ", kMostBuckets,
                    " are allowed. Give fewer, or raise data.buckets.side_multiple.");
  }
  std::ranges::stable_sort(buckets, {}, &Bucket::aspect_ratio);
  if (const auto twin = std::ranges::adjacent_find(buckets, {}, &Bucket::aspect_ratio); twin != buckets.end()) {
    return BadInput("data.buckets.sizes has ", twin[0].name(), " and ", twin[1].name(),
                    ", which have the same aspect ratio. Leave one out.");
  }
  return buckets;
}

int NearestBucket(std::span<const Bucket> buckets, double aspect_ratio) {
  const auto cropped = [&](const Bucket& bucket) { return CroppedShare(aspect_ratio, bucket.aspect_ratio()); };
  return static_cast<int>(std::ranges::min_element(buckets, {}, cropped) - buckets.begin());
}

}  // namespace dalle2
