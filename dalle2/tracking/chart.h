// Curves as SVG, for the report and the comparison.
#pragma once

#include <string>
#include <vector>

#include "dalle2/tracking/curves.h"
#include "dalle2/tracking/page.h"

namespace dalle2 {

struct Chart {
  struct Line {
    std::string name;
    std::vector<Curve::Point> points;
    double last;
    size_t style;  // For CurveClasses.
  };
  // A vertical line with a number, for an amendment or a branch.
  struct Mark {
    double x;
    size_t number;
    std::string text;
    std::string classes;
  };

  std::string title;
  std::string metric;  // It chooses the vertical axis.
  std::string x_name = "step";
  double x_end = 0;
  std::vector<Line> lines;
  std::vector<double> restarts;  // Dashed vertical lines.
  std::vector<Mark> marks;       // From left to right.
  // Long curves are drawn faintly under their moving averages, since noisy curves would hide one another.
  bool smooth = false;
  // Where lines coincide, as a branch and its parent do, the first one shows, and otherwise the last.
  bool first_on_top = false;
};

// A <figure> with a legend, or "" if there are no lines.
std::string DrawChart(const Chart& chart);

// A chart's title, and the key of metrics.jsonl that it shows.
struct ChartTopic {
  std::string title;
  std::string metric;
};

// FID and the other metrics of generated images.
std::vector<ChartTopic> ImageMetricTopics();
// Those of `curves` that only some families have, such as a prior's similarities.
std::vector<std::string> FamilyMetrics(const Curves& curves);

}  // namespace dalle2
