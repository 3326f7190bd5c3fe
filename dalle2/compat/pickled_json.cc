#include "dalle2/compat/pickled_json.h"

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// A pickle's values may be shared, and may contain themselves.
constexpr int kDeepest = 16;
constexpr int kMostValues = 100000;

absl::StatusOr<Json> Convert(const Pickled& value, int depth, int& count) {
  if (depth > kDeepest || ++count > kMostValues) return BadInput("it is far larger than any config.");
  if (value.kind == Pickled::Kind::kInteger) return Json(value.integer);
  if (value.kind == Pickled::Kind::kReal) return Json(value.real);
  if (value.kind == Pickled::Kind::kString) return Json(value.text);
  if (value.kind == Pickled::Kind::kList) {
    Json list = Json::array();
    for (const Pickled* item : value.items) {
      ASSIGN_OR_RETURN(list.emplace_back(), Convert(*item, depth + 1, count));
    }
    return list;
  }
  if (value.state != nullptr && value.entries.empty()) return Convert((*value.state)["__dict__"], depth + 1, count);
  if (value.kind != Pickled::Kind::kDict && value.entries.empty()) return Json();
  Json object = Json::object();
  for (const auto& [key, entry] : value.entries) {
    ASSIGN_OR_RETURN(object[key->text], Convert(*entry, depth + 1, count));
  }
  return object;
}

}  // namespace

absl::StatusOr<Json> ConfigAsJson(const Pickled& value) {
  if (value.kind == Pickled::Kind::kString) return ParseJson(value.text);
  int count = 0;
  ASSIGN_OR_RETURN(const Json json, Convert(value, 0, count));
  // A pickle's strings may be any bytes, and JSON's must be UTF-8.
  return ParseJson(json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

}  // namespace dalle2
