// The report's sample grids, which together never take more than 6 MB.
#pragma once

#include <map>
#include <string>

#include "dalle2/io/file.h"

namespace dalle2 {

class GridSlider {
 public:
  explicit GridSlider(Path run_folder) : folder_(std::move(run_folder)) {}

  // Of up to 40 grids, spread over the run up to `step`. "" if there is none.
  std::string Html(int64_t step);

 private:
  Path folder_;
  std::map<int64_t, std::string> urls_;
};

}  // namespace dalle2
