// Walks a JSON config of the Python trainers, so that every key is either used, noted as having no effect, or refused.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

using Json = nlohmann::ordered_json;

// An error names the line and the column.
absl::StatusOr<Json> ParseJson(std::string_view text);

struct Translation {
  Config config;
  std::vector<std::string> notes;  // One line for each key that has no effect, or another than in Python.
  absl::Status status;             // The first error. Translating goes on after it, to no purpose.
};

class JsonSection {
 public:
  JsonSection(Json object, std::string path, Translation& out);

  // The key's value, and null if it is absent. The key counts as known from here on.
  const Json& Take(const std::string& key);
  // The same where Python takes one value for all stages, or a list with one for each.
  const Json& TakeAt(const std::string& key, size_t stage);
  // An absent section is an empty one.
  JsonSection Section(const std::string& key);

  // Sets our `field` from the value of `key`, unless that is null.
  void Set(const std::string& key, const Json& value, const std::string& field);
  void Map(const std::string& key, const std::string& field) { Set(key, Take(key), field); }
  void MapAt(const std::string& key, size_t stage, const std::string& field) { Set(key, TakeAt(key, stage), field); }
  // Maps each key that is not yet taken, and that `type` has, to the field `prefix` + key.
  void MapTheRest(const google::protobuf::Descriptor& type, const std::string& prefix);

  // `value` as pydantic reads it. Null gives `absent`.
  bool Bool(const std::string& key, const Json& value, bool absent);
  int64_t Integer(const std::string& key, const Json& value, int64_t absent);

  // Notes the key, if it is there.
  void NoEffect(const std::string& key, std::string_view why);
  void Note(const std::string& key, std::string_view text);
  void Refuse(const std::string& key, std::string_view text);

  // Refuses any key that was not taken.
  void Finish();

  const Json& object() const { return object_; }

 private:
  std::string PathOf(const std::string& key) const { return path_.empty() ? key : path_ + "." + key; }

  Json object_;
  std::string path_;
  Translation& out_;
  std::set<std::string> known_;
};

}  // namespace dalle2
