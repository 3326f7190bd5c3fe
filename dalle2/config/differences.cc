#include "dalle2/config/differences.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dalle2/config/options.pb.h"
#include "google/protobuf/text_format.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

std::string PrintValue(const Message& message, const FieldDescriptor& field) {
  if (UnsetIsNotZero(field) && !message.GetReflection()->HasField(message, &field)) return "unset";
  std::vector<std::string> values(field.is_repeated() ? message.GetReflection()->FieldSize(message, &field) : 1);
  for (size_t i = 0; i < values.size(); ++i) {
    TextFormat::PrintFieldValueToString(message, &field, field.is_repeated() ? static_cast<int>(i) : -1, &values[i]);
  }
  return field.is_repeated() ? absl::StrCat("[", absl::StrJoin(values, ", "), "]") : values[0];
}

std::string PrintElement(const Message& message, const FieldDescriptor& field, int index) {
  if (index >= message.GetReflection()->FieldSize(message, &field)) return "absent";
  TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  printer.PrintToString(message.GetReflection()->GetRepeatedMessage(message, &field, index), &text);
  return absl::StrCat("{", absl::StripAsciiWhitespace(text), "}");
}

Difference WithValues(Difference place, std::string before, std::string now) {
  place.before = std::move(before);
  place.now = std::move(now);
  return place;
}

void CompareMessages(const Message& before, const Message& now, const Difference& section,
                     std::vector<Difference>& found);

void CompareLists(const Message& before, const Message& now, const FieldDescriptor& field, const Difference& list,
                  std::vector<Difference>& found) {
  const auto& reflection = *before.GetReflection();
  const int had = reflection.FieldSize(before, &field);
  const int has = reflection.FieldSize(now, &field);
  if (had != has) found.push_back(WithValues(list, absl::StrCat(had, " of them"), absl::StrCat(has)));
  for (int i = 0; i < std::max(had, has); ++i) {
    Difference element = list;
    absl::StrAppend(&element.key, "[", i, "]");
    if (i < std::min(had, has)) {
      CompareMessages(reflection.GetRepeatedMessage(before, &field, i), reflection.GetRepeatedMessage(now, &field, i),
                      element, found);
      continue;
    }
    // It is the list's length that may not change. This only says what the element is.
    element.may_change = true;
    found.push_back(WithValues(element, PrintElement(before, field, i), PrintElement(now, field, i)));
  }
}

void CompareMessages(const Message& before, const Message& now, const Difference& section,
                     std::vector<Difference>& found) {
  const auto& reflection = *before.GetReflection();
  for (int i = 0; i < before.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *before.GetDescriptor()->field(i);
    const Difference place = {.key = absl::StrCat(section.key, section.key.empty() ? "" : ".", field.name()),
                              .may_change = section.may_change || field.options().GetExtension(may_change),
                              .may_amend = section.may_amend || field.options().GetExtension(may_amend),
                              .tied_to_weights = field.options().GetExtension(tied_to_weights)};
    if (field.message_type() == nullptr) {
      Difference values = WithValues(place, PrintValue(before, field), PrintValue(now, field));
      if (values.before != values.now) found.push_back(std::move(values));
    } else if (field.is_repeated()) {
      CompareLists(before, now, field, place, found);
    } else if (const bool had = reflection.HasField(before, &field);
               field.options().GetExtension(is_switch) && had != reflection.HasField(now, &field)) {
      found.push_back(WithValues(place, had ? "present" : "absent", had ? "absent" : "present"));
    } else {
      CompareMessages(reflection.GetMessage(before, &field), reflection.GetMessage(now, &field), place, found);
    }
  }
}

}  // namespace

bool UnsetIsNotZero(const FieldDescriptor& field) {
  const std::string_view name = field.full_name();
  return name == "dalle2.OptimizerConfig.Group.weight_decay" || name == "dalle2.DataConfig.Filter.Field.min" ||
         name == "dalle2.DataConfig.Filter.Field.max";
}

std::string Difference::Describe() const { return absl::StrCat(key, ": ", before, ", now ", now); }

std::vector<Difference> Differences(const Message& before, const Message& now) {
  std::vector<Difference> found;
  CompareMessages(before, now, {}, found);
  return found;
}

}  // namespace dalle2
