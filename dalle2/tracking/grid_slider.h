// A run's sample grids as a part of a page: a slider through the steps, and a caption under each image. The part brings
// its own style and script and uses no ids, so a page may hold any number of them.
#pragma once

#include <map>
#include <string>

#include "dalle2/io/file.h"

namespace dalle2 {

class GridSlider {
 public:
  // Each grid takes 150 kB of the page at most.
  explicit GridSlider(Path run_folder, size_t most_grids = 40)
      : folder_(std::move(run_folder)), most_grids_(most_grids) {}

  // Of grids that are spread over the run up to `step`. "" if there is none.
  std::string Html(int64_t step);

 private:
  struct Grid {
    std::string url;
    std::string figures;  // The HTML that shows its images apart. "" if the file does not say where they are.
  };

  Grid Read(int64_t step) const;

  Path folder_;
  size_t most_grids_;
  std::map<int64_t, Grid> grids_;
};

}  // namespace dalle2
