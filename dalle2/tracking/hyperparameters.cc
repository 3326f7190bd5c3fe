#include "dalle2/tracking/hyperparameters.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/options.pb.h"
#include "dalle2/io/transport/url.h"
#include "dalle2/text/encoding.h"
#include "google/protobuf/text_format.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// `index` is -1 unless the field is a list.
std::string PrintElement(const Message& message, const FieldDescriptor& field, int index) {
  const auto& reflection = *message.GetReflection();
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    // A path is any bytes, and TensorBoard reads only UTF-8.
    return ToUtf8(ToCodePoints(index < 0 ? reflection.GetString(message, &field)
                                         : reflection.GetRepeatedString(message, &field, index)));
  }
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(message, &field, index, &text);
  return text;
}

Hyperparameter ListOfValues(const Message& message, const FieldDescriptor& field, const std::string& key) {
  const char* quote = field.cpp_type() == FieldDescriptor::CPPTYPE_STRING ? "\"" : "";
  std::vector<std::string> elements(message.GetReflection()->FieldSize(message, &field));
  for (int i = 0; i < std::ssize(elements); ++i)
    elements[i] = absl::StrCat(quote, PrintElement(message, field, i), quote);
  const std::string text = absl::StrCat("[", absl::StrJoin(elements, ", "), "]");
  return {.key = key, .value = text, .text = text, .is_set = !elements.empty(), .is_blank = elements.empty()};
}

Hyperparameter SingleValue(const Message& message, const FieldDescriptor& field, const std::string& key) {
  const std::string text = PrintElement(message, field, -1);
  Hyperparameter found = {
      .key = key, .value = text, .text = text, .is_set = message.GetReflection()->HasField(message, &field)};
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    found.value = text == "true";
    return found;
  }
  found.is_blank = !found.is_set && !field.has_default_value();
  if (double number = 0; field.cpp_type() != FieldDescriptor::CPPTYPE_STRING && absl::SimpleAtod(text, &number))
    found.value = number;
  return found;
}

void Flatten(const Message& message, const std::string& prefix, std::vector<Hyperparameter>& found) {
  const auto& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *message.GetDescriptor()->field(i);
    const std::string key = absl::StrCat(prefix, field.name());
    if (const auto* choice = field.real_containing_oneof(); choice != nullptr) {
      if (!reflection.HasField(message, &field)) continue;
      const std::string name(field.name());
      found.push_back({.key = absl::StrCat(prefix, choice->name()), .value = name, .text = name, .is_set = true});
    }
    if (UnsetIsNotZero(field) && !reflection.HasField(message, &field)) continue;
    if (field.message_type() == nullptr) {
      found.push_back(field.is_repeated() ? ListOfValues(message, field, key) : SingleValue(message, field, key));
    } else if (field.is_repeated()) {
      for (int j = 0; j < reflection.FieldSize(message, &field); ++j)
        Flatten(reflection.GetRepeatedMessage(message, &field, j), absl::StrCat(key, "[", j, "]."), found);
    } else {
      const bool is_present = reflection.HasField(message, &field);
      const bool switches = field.options().GetExtension(is_switch);
      if (switches)
        found.push_back({.key = key, .value = is_present, .text = is_present ? "on" : "off", .is_set = is_present});
      if (is_present || !switches) Flatten(reflection.GetMessage(message, &field), key + ".", found);
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<Hyperparameter>> ReadHyperparameters(const Path& run_folder) {
  const Path file = run_folder / "resolved_config.textproto";
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  Config config;
  RETURN_IF_ERROR(ParseText(text, file.string(), config));
  RewriteUrls(config, WithoutCredentials);
  std::vector<Hyperparameter> found;
  Flatten(config, "", found);
  return found;
}

}  // namespace dalle2
