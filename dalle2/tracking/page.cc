#include "dalle2/tracking/page.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr size_t kColours = 8;
constexpr size_t kDashes = 3;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1240px; margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 28px 0 8px; font-size: 19px } h3 { margin: 0; font-size: 14px }
.verdict { border-left: 5px solid #888; background: #8881; padding: 4px 16px; margin: 16px 0 }
.verdict h2, .verdict p { margin: 8px 0 }
.good { border-color: #009e73 } .level { border-color: #e69f00 } .bad { border-color: #d55e00 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 20px }
figure { margin: 0 } .legend { font-size: 13px } .legend span { display: inline-block; margin-right: 8px }
.swatch { display: inline-block; width: 16px; margin: 0 5px 3px 0; border-top: 3px solid }
text { font-size: 11px; fill: #888 } circle { fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
.dense { stroke-width: 1 } .raw { stroke-width: 1; opacity: 0.22 }
.rule { stroke: #8883 } .mark { stroke: #8888; stroke-dasharray: 3 3 }
.change path { stroke: currentColor; stroke-dasharray: none; opacity: 0.5 }
.change text { fill: Canvas; font-size: 9px; font-weight: bold; text-anchor: middle; cursor: default }
.badge { display: inline-block; min-width: 20px; border-radius: 10px; background: currentColor; font-size: 13px; text-align: center }
.badge b { color: Canvas } .grey { color: #888 }
.c0 { color: #3a8fd0 } .c1 { color: #e69f00 } .c2 { color: #009e73 } .c3 { color: #cc79a7 }
.c4 { color: #d55e00 } .c5 { color: #7e62d1 } .c6 { color: #8c6d46 } .c7 { color: #8a9a1f }
.d1 { stroke-dasharray: 6 3; border-top-style: dashed } .d2 { stroke-dasharray: 2 3; border-top-style: dotted }
td, th { padding: 2px 18px 2px 0; vertical-align: top; text-align: left } td:nth-child(-n+2) { white-space: nowrap }
.lines { white-space: pre-line } .whole { white-space: nowrap }
.wide { overflow-x: auto } .wide table { border-collapse: collapse; overflow-wrap: normal }
.wide tr { border-top: 1px solid #8883 } .wide tr:first-child, .wide .more { border-top: 0 }
.wide td, .wide th { padding-block: 4px } .runs { width: 100% } .runs td, .runs th { white-space: nowrap }
.runs .more td { white-space: normal; padding: 0 0 8px 21px; font-size: 13px } .more .verdict { margin: 0; padding: 2px 10px }
.keys td:nth-child(n+2) { white-space: normal; overflow-wrap: anywhere; min-width: 110px }
.beside { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(380px, 100%), 1fr)); gap: 20px }
.beside section { min-width: 0 } #all-grids { width: min(480px, 50%); vertical-align: middle }
#by-step:checked ~ .by-samples, #by-samples:checked ~ .by-step { display: none } label { margin-right: 12px }
pre { font-size: 13px; white-space: pre-wrap }
</style>
)";

}  // namespace

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(ToUtf8(ToCodePoints(text)),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string StartPage(std::string_view title) {
  return absl::StrCat(kHead, "<title>", EscapeHtml(title), "</title><h1>", EscapeHtml(title), "</h1>");
}

std::string CurveClasses(size_t index) {
  const size_t dashes = index / kColours % kDashes;
  return absl::StrCat("c", index % kColours, dashes > 0 ? absl::StrCat(" d", dashes) : "");
}

std::string Swatch(size_t index) { return absl::StrCat(R"(<i class="swatch )", CurveClasses(index), R"("></i>)"); }

std::string ShortNumber(double value) {
  if (std::abs(value) >= 1e6 && std::abs(value) < 1e10) return absl::StrFormat("%.4gM", value / 1e6);
  return std::abs(value) >= 1e4 && std::abs(value) < 1e6 ? absl::StrFormat("%.4gk", value / 1e3)
                                                         : absl::StrFormat("%.4g", value);
}

std::string FormatDate(double seconds_since_1970) {
  return absl::FormatTime("%Y-%m-%d %H:%M UTC", absl::FromUnixSeconds(std::llround(seconds_since_1970)),
                          absl::UTCTimeZone());
}

}  // namespace dalle2
