// Where each image is in a sample grid, and its caption. The grid's PNG file holds this as a note, so that the report
// can show the images apart.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dalle2 {

inline constexpr const char* kGridCellsNote = "cells";

struct GridCell {
  // In the grid's pixels.
  struct Square {
    int64_t left = 0;
    int64_t top = 0;
    int64_t side = 0;
  };

  std::string caption;
  std::optional<Square> real;  // A cell of one of grid.prompts has none.
  Square generated;
};

std::string EncodeGridCells(const std::vector<GridCell>& cells);

// Empty if the note is missing or damaged.
std::vector<GridCell> DecodeGridCells(std::string_view note);

}  // namespace dalle2
