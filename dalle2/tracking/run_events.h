// DIR/events.jsonl: what happened to a run, as one JSON object for each start, end, fall of the rate and the like.
// Unlike the metrics, a resume takes nothing back.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dalle2/io/file.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

// Adds `event`, `step` and `time`, in seconds since 1970. A fault is only a warning.
void AddEvent(const Path& run_folder, std::string_view kind, int64_t step,
              nlohmann::json details = nlohmann::json::object());

class RunEvents {
 public:
  // Lines that are damaged are left out.
  explicit RunEvents(const Path& run_folder);

  const std::vector<nlohmann::json>& all() const { return all_; }
  // The newest of a kind, or an empty object.
  nlohmann::json Last(std::string_view kind) const;

 private:
  std::vector<nlohmann::json> all_;
};

// A field as text, whatever its type. "" if it is not there.
std::string TextOf(const nlohmann::json& event, const char* key);

double SecondsSince1970();

}  // namespace dalle2
