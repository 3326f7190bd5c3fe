#include "dalle2/tracking/config_table.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/page.h"

namespace dalle2 {
namespace {

// Null if the config does not have the key, as when its section is off or its list is shorter.
const Hyperparameter* Find(const ConfigColumn& column, const std::string& key) {
  const auto found = std::ranges::find(column.config, key, &Hyperparameter::key);
  return found == column.config.end() ? nullptr : &*found;
}

std::string ModelOf(const ConfigColumn& column) {
  const Hyperparameter* model = Find(column, kModelKey);
  return model == nullptr ? "" : model->text;
}

// In the schema's order: a key that only a later config has goes after the key before it in that config.
std::vector<std::string> AllKeys(const std::vector<ConfigColumn>& columns) {
  std::vector<std::string> keys;
  for (const ConfigColumn& column : columns) {
    auto next = keys.begin();
    for (const Hyperparameter& entry : column.config) {
      auto place = std::ranges::find(keys, entry.key);
      if (place == keys.end()) place = keys.insert(next, entry.key);
      next = place + 1;
    }
  }
  return keys;
}

bool Differs(const std::vector<ConfigColumn>& columns, const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  const auto has_that_model = [&](const ConfigColumn& column) { return ModelOf(column) == section; };
  const bool is_of_a_model = std::ranges::any_of(columns, has_that_model);
  std::set<std::string> values;
  bool one_lacks_it = false;
  bool one_sets_it = false;
  for (const ConfigColumn& column : columns) {
    if (is_of_a_model && !has_that_model(column)) continue;
    const Hyperparameter* entry = Find(column, key);
    if (entry == nullptr) {
      one_lacks_it = true;
      continue;
    }
    values.insert(entry->text);
    one_sets_it = one_sets_it || entry->is_set;
  }
  return values.size() > 1 || (one_lacks_it && one_sets_it);
}

std::string Cell(const Hyperparameter* entry) {
  if (entry == nullptr) return R"(<td class="grey">–)";
  if (entry->is_blank) return R"(<td class="grey">unset)";
  return absl::StrCat(entry->is_set ? "<td>" : R"(<td class="grey">)", EscapeHtml(CutText(entry->text, 2000)));
}

}  // namespace

std::string ConfigTable(const std::vector<ConfigColumn>& columns) {
  std::string rows;
  for (const std::string& key : AllKeys(columns)) {
    if (!Differs(columns, key)) continue;
    absl::StrAppend(&rows, "\n<tr><td>", key);
    for (const ConfigColumn& column : columns) rows += Cell(Find(column, key));
  }
  if (rows.empty()) return "";
  std::string html = R"(<table class="keys"><tr><th>Key)";
  for (const ConfigColumn& column : columns) absl::StrAppend(&html, "<th>", column.heading);
  return absl::StrCat(html, rows, "\n</table>");
}

}  // namespace dalle2
