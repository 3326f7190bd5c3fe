#include "dalle2/tracking/grid_slider.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "dalle2/base/strings.h"
#include "dalle2/io/image/image.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/chart.h"
#include "dalle2/tracking/grid_cells.h"
#include "dalle2/tracking/metrics_reader.h"
#include "dalle2/tracking/run_events.h"

namespace dalle2 {
namespace {

constexpr size_t kCaptionBytes = 1024;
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

std::string DataUrl(const std::string& png, Image image) {
  if (png.size() <= kMostBytes) return "data:image/png;base64," + absl::Base64Escape(png);
  for (;; image = Shrunk(image)) {
    if (const std::string jpeg = EncodeJpeg(image, 80); jpeg.size() <= kMostBytes)
      return "data:image/jpeg;base64," + absl::Base64Escape(jpeg);
  }
}

// Those that are chosen change seldom as the run grows.
std::vector<int64_t> ChooseSteps(const Path& folder, int64_t last, size_t most) {
  std::vector<int64_t> steps;
  for (const std::string& name : ListFolder(folder / "samples").value_or(std::vector<std::string>())) {
    if (int64_t step = 0;
        absl::SimpleAtoi(absl::StripSuffix(absl::StripPrefix(name, "step_"), ".png"), &step) && step <= last)
      steps.push_back(step);
  }
  std::ranges::sort(steps);
  size_t stride = 1;
  while (steps.size() > stride * (std::max<size_t>(most, 2) - 1)) stride *= 2;
  std::vector<int64_t> chosen;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (i % stride == 0 || i + 1 == steps.size()) chosen.push_back(steps[i]);
  }
  return chosen;
}

std::string CaptionHtml(std::string_view caption) {
  return EscapeHtml(DecodeText(CutText(caption, kCaptionBytes)).text);
}

// Shows one square of the grid, which is its background. All lengths are relative, since the grid may have been shrunk.
std::string Tile(const GridCell::Square& square, const Image& grid, std::string_view label) {
  const auto percent = [](int64_t part, int64_t whole) {
    return 100 * static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
  };
  return absl::StrFormat(
      R"(<i role="img" aria-label="%s" style="background-size:%.3f%% %.3f%%;background-position:%.4f%% %.4f%%"></i>)",
      label, percent(grid.width, square.side), percent(grid.height, square.side),
      percent(square.left, grid.width - square.side), percent(square.top, grid.height - square.side));
}

std::string Figures(const std::vector<GridCell>& cells, const Image& grid) {
  std::string held_out;
  std::string prompted;
  for (const GridCell& cell : cells) {
    const int64_t width = std::clamp<int64_t>(cell.generated.side, 96, 512);
    absl::StrAppendFormat(cell.real ? &held_out : &prompted,
                          R"(<figure style="width:%dpx">%s%s<figcaption>%s</figcaption></figure>)", width,
                          cell.real ? Tile(*cell.real, grid, "Real") : "", Tile(cell.generated, grid, "Generated"),
                          CaptionHtml(cell.caption));
  }
  if (prompted.empty()) return held_out;
  return absl::StrCat(held_out, "<p>From the prompts in grid.prompts:</p>", prompted);
}

// For a grid whose file does not say where its images are.
std::string CaptionList(const Path& folder) {
  const nlohmann::json event = RunEvents(folder).Last("captions");
  if (!event.contains("captions") || !event["captions"].is_array()) return "";
  std::string items;
  for (const nlohmann::json& caption : event["captions"]) {
    if (caption.is_string()) absl::StrAppend(&items, "<li>", CaptionHtml(caption.get<std::string>()), "</li>");
  }
  return absl::StrCat("<ol>", items, "</ol>");
}

// A sheet has the grid as a background of no size, and its tiles inherit that.
constexpr std::string_view kStyle = R"(<style>
.grid-slider input { width: min(480px, 60%); vertical-align: middle } .grid-slider > img { max-width: 100% }
.grid-slider .sheet:not([hidden]) { display: flex; flex-wrap: wrap; gap: 12px 6px; background-size: 0 }
.grid-slider .sheet p { width: 100%; margin: 0 } .grid-slider ol { flex: 1; columns: 280px; font-size: 13px }
.grid-slider figure { margin: 0; max-width: 100%; background-image: inherit; background-size: 0 }
.grid-slider figure > i { display: block; aspect-ratio: 1; margin-bottom: 2px; background-image: inherit; image-rendering: pixelated }
.grid-slider figcaption { font-size: 12px; line-height: 1.3; max-height: 7.8em; overflow: auto; overflow-wrap: anywhere }
</style>)";

// Without the script, the page shows the last grid whole.
constexpr std::string_view kScript = R"(<script>{
const root = document.currentScript.parentElement, slider = root.querySelector("input");
const grids = root.querySelectorAll("img"), sheets = root.querySelectorAll(".sheet");
(slider.oninput = () => {
  const grid = grids[slider.value], sheet = sheets[grid.dataset.sheet], apart = sheet.querySelector("figure") != null;
  grids.forEach(other => other.hidden = apart || other != grid);
  sheets.forEach(other => other.hidden = other != sheet);
  sheet.style.backgroundImage = apart ? `url("${grid.src}")` : "";
  root.querySelector("output").textContent = grid.alt;
})();
}</script>)";

}  // namespace

GridSlider::Grid GridSlider::Read(int64_t step) const {
  const std::string png = ReadFile(GridFile(folder_, step)).value_or("");
  const absl::StatusOr<Image> image = DecodeImage(png);
  if (!image.ok()) return {};
  return {DataUrl(png, *image), Figures(DecodeGridCells(PngNote(png, kGridCellsNote)), *image)};
}

std::string GridSlider::Html(int64_t step) {
  std::map<int64_t, Grid> grids;
  for (const int64_t chosen : ChooseSteps(folder_, step, most_grids_)) {
    Grid grid = grids_.contains(chosen) ? std::move(grids_[chosen]) : Read(chosen);
    if (!grid.url.empty()) grids[chosen] = std::move(grid);
  }
  grids_ = std::move(grids);
  if (grids_.empty()) return "";
  std::string html = absl::StrFormat(
      R"(<div class="grid-slider">%1$s<p><input type="range" aria-label="Step" max="%2$d" value="%2$d"> <output></output></p>)",
      kStyle, grids_.size() - 1);
  // Grids with the same captions share a sheet.
  std::vector<std::string_view> sheets;
  for (const auto& [at, grid] : grids_) {
    if (sheets.empty() || sheets.back() != grid.figures) sheets.push_back(grid.figures);
    absl::StrAppendFormat(&html, R"(<img alt="Step %s" data-sheet="%d" src="%s"%s>)", WithCommas(at), sheets.size() - 1,
                          grid.url, at == grids_.rbegin()->first ? "" : " hidden");
  }
  for (const std::string_view figures : sheets)
    absl::StrAppend(&html, R"(<div class="sheet" hidden>)", figures.empty() ? CaptionList(folder_) : figures, "</div>");
  return absl::StrCat(html, kScript, "</div>");
}

}  // namespace dalle2
