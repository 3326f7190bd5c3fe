// What the report and the comparison share: the head of the page with its styles, and escaping.
#pragma once

#include <string>
#include <string_view>

namespace dalle2 {

// Any text, as HTML that shows it.
std::string EscapeHtml(std::string_view text);

// A page up to its heading. The page may load nothing from elsewhere.
std::string StartPage(std::string_view title);

// The classes that give the `index`th curve its colour, and once the colours have run out its dashes.
std::string CurveClasses(size_t index);
// A short line in that style, for legends.
std::string Swatch(size_t index);

// Four digits: 0.001234, 12.35k.
std::string ShortNumber(double value);
std::string FormatDate(double seconds_since_1970);

}  // namespace dalle2
