// DIR/report.html: one page that needs no server and no network. It is made of the run folder's files alone.
#pragma once

#include <string>

#include "dalle2/tracking/curves.h"
#include "dalle2/tracking/grid_slider.h"
#include "dalle2/tracking/time_account.h"

namespace dalle2 {

class Report {
 public:
  explicit Report(const Path& run_folder) : folder_(run_folder), grids_(run_folder), times_(RunEvents(run_folder)) {}

  void Add(const LoggedStep& logged) {
    curves_.Add(logged);
    times_.Add(logged);
  }
  std::string Html();

 private:
  Path folder_;
  Curves curves_;
  GridSlider grids_;
  StepTimes times_;
};

}  // namespace dalle2
