#include "dalle2/config/resolved.h"

#include <memory>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "google/protobuf/util/message_differencer.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// ParseResolved finds the derived values by this line, so it must not be reworded.
constexpr std::string_view kHeading = "# The run derived these values. They follow the keys above if you change those.";

std::vector<const FieldDescriptor*> FieldsThatAreSet(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

bool IsSection(const FieldDescriptor& field) { return field.message_type() != nullptr && !field.is_repeated(); }

bool AreEqual(const Message& a, const Message& b, const FieldDescriptor* field) {
  return google::protobuf::util::MessageDifferencer().CompareWithFields(a, b, {field}, {field});
}

void RemoveGiven(const Message& given, Message& resolved) {
  const auto& reflection = *resolved.GetReflection();
  for (const FieldDescriptor* field : FieldsThatAreSet(resolved)) {
    bool is_given = false;
    if (IsSection(*field)) {
      Message& section = *reflection.MutableMessage(&resolved, field);
      RemoveGiven(reflection.GetMessage(given, field), section);
      is_given = FieldsThatAreSet(section).empty();
    } else {
      is_given = AreEqual(given, resolved, field);
    }
    if (is_given) reflection.ClearField(&resolved, field);
  }
}

// A derived list replaces the given one, and MergeFrom would join the two.
void ClearDerivedLists(const Message& derived, Message& given) {
  const auto& reflection = *given.GetReflection();
  for (const FieldDescriptor* field : FieldsThatAreSet(derived)) {
    if (field->is_repeated()) reflection.ClearField(&given, field);
    if (IsSection(*field))
      ClearDerivedLists(reflection.GetMessage(derived, field), *reflection.MutableMessage(&given, field));
  }
}

// Moves the fields of `given` into `config` wherever `config` has the derived value.
void RestoreGiven(const Message& derived, Message& given, Message& config) {
  const auto& reflection = *config.GetReflection();
  for (const FieldDescriptor* field : FieldsThatAreSet(derived)) {
    if (IsSection(*field) && reflection.HasField(config, field)) {
      RestoreGiven(reflection.GetMessage(derived, field), *reflection.MutableMessage(&given, field),
                   *reflection.MutableMessage(&config, field));
    } else if (AreEqual(derived, config, field)) {
      reflection.SwapFields(&given, &config, {field});
    }
  }
}

absl::Status ParseDerived(std::string_view text, std::string_view source, Message& derived) {
  // The other lines stay as empty ones, so that an error names the right line.
  std::string values;
  bool is_derived = false;
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    is_derived = is_derived && absl::ConsumePrefix(&line, "#");
    absl::StrAppend(&values, is_derived ? line : "", "\n");
    is_derived = is_derived || line.starts_with(kHeading);
  }
  return ParseText(values, source, derived);
}

}  // namespace

std::string PrintResolved(const Message& given, const Message& resolved) {
  const std::unique_ptr<Message> derived(resolved.New());
  derived->CopyFrom(resolved);
  RemoveGiven(given, *derived);
  std::string text = PrintText(given);
  const std::string values = PrintText(*derived);
  if (!values.empty()) absl::StrAppend(&text, "\n", kHeading, "\n");
  for (const std::string_view line : absl::StrSplit(values, '\n', absl::SkipEmpty()))
    absl::StrAppend(&text, "# ", line, "\n");
  return text;
}

absl::Status ParseResolved(std::string_view text, std::string_view source, Message& resolved) {
  RETURN_IF_ERROR(ParseText(text, source, resolved));
  const std::unique_ptr<Message> derived(resolved.New());
  RETURN_IF_ERROR(ParseDerived(text, source, *derived));
  ClearDerivedLists(*derived, resolved);
  resolved.MergeFrom(*derived);
  return absl::OkStatus();
}

absl::Status RemoveDerived(std::string_view text, std::string_view source, Message& config) {
  const std::unique_ptr<Message> given(config.New());
  const std::unique_ptr<Message> derived(config.New());
  RETURN_IF_ERROR(ParseText(text, source, *given));
  RETURN_IF_ERROR(ParseDerived(text, source, *derived));
  RestoreGiven(*derived, *given, config);
  return absl::OkStatus();
}

}  // namespace dalle2
