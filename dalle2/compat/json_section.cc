#include "dalle2/compat/json_section.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

// As the value of a key=value override. Python reads 1e6 and "8" where it wants a whole number.
std::string AsOverride(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_array())
    return absl::StrJoin(value, ",", [](std::string* out, const Json& item) { *out += AsOverride(item); });
  if (value.is_number_float() && std::abs(value.get<double>()) < 1e18 && std::trunc(value.get<double>()) == value) {
    return absl::StrCat(value.get<int64_t>());
  }
  return value.dump();
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) {
  if (NestsTooDeeply(text)) return BadInput("it nests more than ", kDeepestNesting, " deep, and no config does.");
  // Python keeps the last of two equal keys and says nothing.
  std::vector<std::set<std::string>> open_objects;
  std::string repeated;
  const auto watch = [&](int /*depth*/, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key && !open_objects.back().insert(parsed).second) repeated = parsed;
    return true;
  };
  try {
    Json parsed = Json::parse(AsStrictJson(text, /*quote_non_finite=*/true), watch, /*allow_exceptions=*/true,
                              /*ignore_comments=*/true);
    if (!repeated.empty()) return BadInput("the key \"", repeated, "\" occurs twice in one section. Remove one.");
    return parsed;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return BadInput("it is not valid JSON: ", what.substr(what.find("] ") + 2));
  }
}

JsonSection::JsonSection(Json object, std::string path, Translation& out)
    : object_(std::move(object)), path_(std::move(path)), out_(out) {
  if (object_.is_object()) return;
  if (!object_.is_null())
    out_.status.Update(BadInput(path_.empty() ? "the file" : path_, " must be an object, {...}."));
  object_ = Json::object();
}

const Json& JsonSection::Take(const std::string& key) {
  static const Json kNull;  // NOLINT(readability-identifier-naming)
  known_.insert(key);
  return object_.contains(key) ? object_.at(key) : kNull;
}

const Json& JsonSection::TakeAt(const std::string& key, size_t stage) {
  const Json& value = Take(key);
  if (!value.is_array() || value.empty()) return value;
  if (stage >= value.size())
    Refuse(key, absl::StrCat("has no value for U-Net ", stage + 1,
                             ". Give one for each, or a single one that is not in a list."));
  return value[std::min(stage, value.size() - 1)];
}

JsonSection JsonSection::Section(const std::string& key) { return {Take(key), PathOf(key), out_}; }

void JsonSection::Set(const std::string& key, const Json& value, const std::string& field) {
  if (value.is_null()) return;
  const std::string text = AsOverride(value);
  if (text.empty() && !field.ends_with("url")) return Refuse(key, "is empty. Give a value, or remove the key.");
  out_.status.Update(At(PathOf(key), SetField(field, text, out_.config)));
}

void JsonSection::MapTheRest(const google::protobuf::Descriptor& type, const std::string& prefix) {
  for (int i = 0; i < type.field_count(); ++i) {
    const std::string key(type.field(i)->name());
    if (!known_.contains(key)) Map(key, prefix + key);
  }
}

bool JsonSection::Bool(const std::string& key, const Json& value, bool absent) {
  if (!value.is_null() && !absl::SimpleAtob(AsOverride(value), &absent)) Refuse(key, "must be true or false.");
  return absent;
}

int64_t JsonSection::Integer(const std::string& key, const Json& value, int64_t absent) {
  int64_t number = absent;
  if (value.is_null() || (absl::SimpleAtoi(AsOverride(value), &number) && number >= 0)) return number;
  Refuse(key, "must be a whole number, from 0.");
  return absent;
}

void JsonSection::NoEffect(const std::string& key, std::string_view why) {
  if (!Take(key).is_null()) Note(key, absl::StrCat("has no effect: ", why));
}

void JsonSection::Note(const std::string& key, std::string_view text) {
  out_.notes.push_back(absl::StrCat(PathOf(key), " ", text));
}

void JsonSection::Refuse(const std::string& key, std::string_view text) {
  out_.status.Update(BadInput(PathOf(key), " ", text));
}

void JsonSection::Finish() {
  for (const auto& [key, value] : object_.items()) {
    if (known_.contains(key)) continue;
    const std::string hint = SuggestName(key, {known_.begin(), known_.end()});
    // A misspelt key is the cause of whatever else went wrong.
    out_.status = BadInput("unknown key ", PathOf(key), ".", hint.empty() ? " Remove it." : hint);
    return;
  }
}

}  // namespace dalle2
