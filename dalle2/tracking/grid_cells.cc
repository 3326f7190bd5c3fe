#include "dalle2/tracking/grid_cells.h"

#include <algorithm>

#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

using Json = nlohmann::json;

Json ToJson(const GridCell::Square& square) { return {square.left, square.top, square.side}; }

std::optional<GridCell::Square> SquareIn(const Json& cell, const char* key) {
  if (!cell.contains(key) || !cell[key].is_array() || cell[key].size() != 3) return std::nullopt;
  const Json& numbers = cell[key];
  const auto fits = [](const Json& number) { return number.is_number_unsigned() && number <= INT32_MAX; };
  if (!std::all_of(numbers.begin(), numbers.end(), fits)) return std::nullopt;
  const GridCell::Square square = {numbers[0], numbers[1], numbers[2]};
  return square.side > 0 ? std::optional(square) : std::nullopt;
}

}  // namespace

std::string EncodeGridCells(const std::vector<GridCell>& cells) {
  Json list = Json::array();
  for (const GridCell& cell : cells) {
    Json object = {{"caption", cell.caption}, {"generated", ToJson(cell.generated)}};
    if (cell.real) object["real"] = ToJson(*cell.real);
    list.push_back(std::move(object));
  }
  return list.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::vector<GridCell> DecodeGridCells(std::string_view note) {
  const Json list = ParseShallowJson(note).value_or(nullptr);
  if (!list.is_array()) return {};
  std::vector<GridCell> cells;
  for (const Json& object : list) {
    const std::optional<GridCell::Square> generated = SquareIn(object, "generated");
    if (!generated || !object.contains("caption") || !object["caption"].is_string()) return {};
    cells.push_back({object["caption"], SquareIn(object, "real"), *generated});
  }
  return cells;
}

}  // namespace dalle2
