// Curves as SVG, for the report.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dalle2/tracking/curves.h"

namespace dalle2 {

// Any text, as HTML that shows it.
std::string EscapeHtml(std::string_view text);

// A <figure> with those of the named curves that the run has, or "". A dashed line stands at each of `marks`.
std::string DrawChart(std::string_view title, const Curves& curves, const std::vector<std::string>& names,
                      const std::vector<double>& marks);

}  // namespace dalle2
