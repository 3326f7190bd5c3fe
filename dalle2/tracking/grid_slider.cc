#include "dalle2/tracking/grid_slider.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "dalle2/base/strings.h"
#include "dalle2/io/image/image.h"
#include "dalle2/tracking/metrics_reader.h"

namespace dalle2 {
namespace {

constexpr size_t kMostGrids = 40;
constexpr size_t kMostBytes = 110'000;  // Of each, before Base64.

Image Shrunk(const Image& image) {
  Image small = {std::max(image.width * 3 / 4, 1), std::max(image.height * 3 / 4, 1), 3, {}};
  const auto at = [&](int y, int x, int c) {
    return image
        .pixels[(size_t{1} * std::min(y, image.height - 1) * image.width + std::min(x, image.width - 1)) * 3 + c];
  };
  for (int y = 0; y < small.height; ++y) {
    for (int i = 0; i < small.width * 3; ++i) {
      const int top = y * 4 / 3;
      const int left = i / 3 * 4 / 3;
      small.pixels.push_back(
          (at(top, left, i % 3) + at(top, left + 1, i % 3) + at(top + 1, left, i % 3) + at(top + 1, left + 1, i % 3)) /
          4);
    }
  }
  return small;
}

std::string DataUrl(const Path& file) {
  const std::string png = ReadFile(file).value_or("");
  absl::StatusOr<Image> image = DecodeImage(png);
  if (!image.ok()) return "";
  if (png.size() <= kMostBytes) return "data:image/png;base64," + absl::Base64Escape(png);
  for (;; image = Shrunk(*image)) {
    if (const std::string jpeg = EncodeJpeg(*image, 80); jpeg.size() <= kMostBytes)
      return "data:image/jpeg;base64," + absl::Base64Escape(jpeg);
  }
}

// Those that are chosen change seldom as the run grows.
std::vector<int64_t> ChooseSteps(const Path& folder, int64_t last) {
  std::vector<int64_t> steps;
  for (const std::string& name : ListFolder(folder / "samples").value_or(std::vector<std::string>())) {
    if (int64_t step = 0;
        absl::SimpleAtoi(absl::StripSuffix(absl::StripPrefix(name, "step_"), ".png"), &step) && step <= last)
      steps.push_back(step);
  }
  std::ranges::sort(steps);
  size_t stride = 1;
  while (steps.size() > stride * (kMostGrids - 1)) stride *= 2;
  std::vector<int64_t> chosen;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (i % stride == 0 || i + 1 == steps.size()) chosen.push_back(steps[i]);
  }
  return chosen;
}

constexpr std::string_view kScript = R"(<script>
const slider = document.getElementById("slider"), grids = document.querySelectorAll(".grid");
(slider.oninput = () => {
  grids.forEach((grid, i) => grid.hidden = i != slider.value);
  document.getElementById("shown").textContent = grids[slider.value].alt;
})();
</script>)";

}  // namespace

std::string GridSlider::Html(int64_t step) {
  std::map<int64_t, std::string> urls;
  for (const int64_t chosen : ChooseSteps(folder_, step)) {
    if (std::string url = urls_.contains(chosen) ? std::move(urls_[chosen]) : DataUrl(GridFile(folder_, chosen));
        !url.empty())
      urls[chosen] = std::move(url);
  }
  urls_ = std::move(urls);
  if (urls_.empty()) return "";
  std::string html = absl::StrFormat(
      R"(<p><input id="slider" type="range" aria-label="Step" max="%1$d" value="%1$d"> <output id="shown"></output></p>)",
      urls_.size() - 1);
  for (const auto& [at, url] : urls_)
    absl::StrAppendFormat(&html, R"(<img class="grid" alt="Step %s" src="%s"%s>)", WithCommas(at), url,
                          at == urls_.rbegin()->first ? "" : " hidden");
  return absl::StrCat(html, kScript);
}

}  // namespace dalle2
