#include "dalle2/config/fields.h"

#include <cmath>
#include <memory>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/options.pb.h"
#include "dalle2/config/string_list.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/config/text_place.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"

namespace dalle2 {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

struct FirstError : google::protobuf::io::ErrorCollector {
  void RecordError(int at_line, int at_column, std::string_view text) override {
    if (!message.empty()) return;
    line = at_line + 1;
    column = at_column + 1;
    message = text;
  }
  int line = 0;
  int column = 0;
  std::string message;
};

absl::Status UnknownKey(std::string_view key, const Message& config, const std::string& hint) {
  const std::string_view schema = config.GetDescriptor()->file()->name();
  return BadInput("unknown key ", key, ".",
                  hint.empty() ? absl::StrCat(" ", schema, " and its imports list all.") : hint);
}

// What stands between two dots of a key: "name", or "name[index]" for an element of a list of sections.
struct KeyPart {
  // Null unless more parts can follow.
  const Descriptor* section() const { return field->is_repeated() && !index ? nullptr : field->message_type(); }

  const FieldDescriptor* field = nullptr;
  std::optional<int> index;
};

std::optional<KeyPart> FindPart(std::string_view text, const Descriptor& section) {
  const std::string_view name = text.substr(0, text.find('['));
  const FieldDescriptor* field = section.FindFieldByName(name);
  if (field == nullptr) return std::nullopt;
  if (name == text) return KeyPart{field, std::nullopt};
  if (!field->is_repeated() || field->message_type() == nullptr) return std::nullopt;
  std::string_view digits = text.substr(name.size() + 1);
  int index = 0;
  if (!absl::ConsumeSuffix(&digits, "]") || !absl::SimpleAtoi(digits, &index) || index < 0) return std::nullopt;
  return KeyPart{field, index};
}

// Empty if there is no such key.
std::vector<KeyPart> FindKey(std::string_view key, const Descriptor& root) {
  std::vector<KeyPart> parts;
  for (const std::string_view text : absl::StrSplit(key, '.')) {
    const Descriptor* section = parts.empty() ? &root : parts.back().section();
    const std::optional<KeyPart> part = section == nullptr ? std::nullopt : FindPart(text, *section);
    if (!part) return {};
    parts.push_back(*part);
  }
  return parts;
}

// The section that a part of `key` names within `parent`.
absl::StatusOr<Message*> OpenSection(std::string_view key, const KeyPart& part, Message& parent) {
  const auto& reflection = *parent.GetReflection();
  if (!part.index) return reflection.MutableMessage(&parent, part.field);
  const int size = reflection.FieldSize(parent, part.field);
  if (*part.index < size) return reflection.MutableRepeatedMessage(&parent, part.field, *part.index);
  const std::string_view list = key.substr(0, key.find('['));
  return BadInput(key, ": ", list, size == 0 ? " is empty" : absl::StrCat(" ends at [", size - 1, "]"),
                  ". To add an element, give the whole list: ", list, "='[{...}, {...}]'.");
}

// Parses the fields of `text`, which is all or part of the value of `key`. `form` is what that value looks like.
absl::Status MergeSections(std::string_view key, std::string_view form, std::string_view text, const Message& config,
                           Message& section) {
  FirstError error;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.MergeFromString(text, &section)) return absl::OkStatus();
  const std::vector<std::string> parts = absl::StrSplit(error.message, '"');
  const bool is_unknown = parts.size() == 5 && absl::StrContains(parts[2], "no field named");
  const std::string hint = is_unknown ? SuggestKey(absl::StrCat(key, ".", parts[3]), {&config}) : "";
  return BadInput(key, " must be ", form, ": ", error.message, hint);
}

absl::Status SetElement(std::string_view key, std::string_view value, const Message& config, Message& element) {
  constexpr std::string_view kForm = "{fields in braces}";
  std::string_view fields = absl::StripAsciiWhitespace(value);
  if (!absl::ConsumePrefix(&fields, "{") || !absl::ConsumeSuffix(&fields, "}"))
    return BadInput(key, " must be ", kForm, ", not '", value, "'. To remove an element, give the whole list.");
  element.Clear();
  return MergeSections(key, kForm, fields, config, element);
}

std::string Expected(const FieldDescriptor& field) {
  std::string kind;
  if (field.enum_type() != nullptr) {
    std::vector<std::string_view> names;
    names.reserve(field.enum_type()->value_count());
    for (int i = 0; i < field.enum_type()->value_count(); ++i) names.push_back(field.enum_type()->value(i)->name());
    kind = "one of " + absl::StrJoin(names, ", ");
  } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    kind = "true or false";
  } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
    kind = "a number";
  } else if (field.message_type() != nullptr) {
    kind = "{fields in braces}";
  } else {
    kind = absl::StrCat("a whole number (", field.cpp_type_name(), ")");
  }
  return field.is_repeated() ? "a list, each " + kind : kind;
}

// Protobuf's parser takes any number for an enum, and reads 010 as eight.
bool IsPlainValue(const FieldDescriptor& field, std::string_view value) {
  if (field.enum_type() != nullptr) return field.enum_type()->FindValueByName(value) != nullptr;
  return value.size() < 2 || value[0] != '0' || !absl::ascii_isdigit(value[1]);
}

bool ParseValue(const FieldDescriptor& field, std::string_view value, Message& message) {
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    message.GetReflection()->SetString(&message, &field, std::string(value));
    return true;
  }
  value = absl::StripAsciiWhitespace(value);
  if (value.size() >= 2 && value.front() == '"' && value.back() == '"') value = value.substr(1, value.size() - 2);
  FirstError error;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  return IsPlainValue(field, value) && parser.ParseFieldValueFromString(value, &field, &message);
}

std::optional<double> Number(const Message& message, const FieldDescriptor& field, int index) {
  const auto& r = *message.GetReflection();
  const bool list = field.is_repeated();
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return list ? r.GetRepeatedInt32(message, &field, index) : r.GetInt32(message, &field);
    case FieldDescriptor::CPPTYPE_INT64:
      return list ? r.GetRepeatedInt64(message, &field, index) : r.GetInt64(message, &field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return list ? r.GetRepeatedDouble(message, &field, index) : r.GetDouble(message, &field);
    default:
      return std::nullopt;
  }
}

absl::Status CheckNumber(const std::string& key, double value, const google::protobuf::FieldOptions& options) {
  if (!std::isfinite(value)) return BadInput(key, " is ", value, ". Give a finite number.");
  const auto check = [&](const auto& bound, auto holds, std::string_view words) {
    if (!options.HasExtension(bound) || holds(value, options.GetExtension(bound))) return absl::OkStatus();
    return BadInput(key, " is ", value, ". It must be ", words, " ", options.GetExtension(bound), ".");
  };
  RETURN_IF_ERROR(check(at_least, std::greater_equal<>(), "at least"));
  RETURN_IF_ERROR(check(above, std::greater<>(), "above"));
  RETURN_IF_ERROR(check(at_most, std::less_equal<>(), "at most"));
  return check(below, std::less<>(), "below");
}

absl::Status CheckBoundsUnder(const Message& message, const std::string& prefix) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const std::string key = absl::StrCat(prefix, field->name());
    for (int i = 0; i < (field->is_repeated() ? reflection.FieldSize(message, field) : 1); ++i) {
      if (field->message_type() != nullptr) {
        RETURN_IF_ERROR(CheckBoundsUnder(field->is_repeated() ? reflection.GetRepeatedMessage(message, field, i)
                                                              : reflection.GetMessage(message, field),
                                         key + "."));
      } else if (const std::optional<double> value = Number(message, *field, i)) {
        RETURN_IF_ERROR(CheckNumber(key, *value, field->options()));
      } else if (field->enum_type() != nullptr && !field->is_repeated() &&
                 field->enum_type()->FindValueByNumber(reflection.GetEnumValue(message, field)) == nullptr) {
        return BadInput(key, " must be ", Expected(*field), ".");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ParseText(std::string_view text, std::string_view source, Message& message) {
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  FirstError error;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(text, &message)) return absl::OkStatus();

  // The parser quotes the names: Message type "T" has no field named "F", or ... value of "V" for field "F".
  const std::vector<std::string> parts = absl::StrSplit(error.message, '"');
  // The model's section may come after the error.
  const std::unique_ptr<Message> whole(message.New());
  parser.AllowUnknownField(true);
  FirstError ignored;
  parser.RecordErrorsTo(&ignored);
  (void)parser.ParseFromString(text, whole.get());
  const TextPlace place = FindPlace(text, error.line, error.column, *whole);
  std::string hint;
  if (parts.size() == 5 && absl::StrContains(parts[2], "no field named")) {
    const std::string key = place.prefix + parts[3];
    error.message = UnknownKey(key, *place.configs[0], SuggestKeyInFile(key, place.configs)).message();
  } else if (parts.size() == 5 && absl::StrContains(parts[0], "Unknown enumeration value")) {
    if (const FieldDescriptor* field = place.section->FindFieldByName(parts[3]))
      hint = absl::StrCat(" ", place.prefix, parts[3], " is ", Expected(*field), ".");
  }
  return BadInput(source, ":", error.line, ":", error.column, ": ", error.message, hint);
}

std::string PrintText(const Message& message) {
  TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

absl::Status CheckKey(std::string_view key, const std::vector<const Message*>& configs) {
  if (!FindKey(key, *configs[0]->GetDescriptor()).empty()) return absl::OkStatus();
  return UnknownKey(key, *configs[0], SuggestKey(key, configs));
}

absl::Status SetField(std::string_view key, std::string_view value, Message& message) {
  RETURN_IF_ERROR(CheckKey(key, {&message}));
  const std::vector<KeyPart> parts = FindKey(key, *message.GetDescriptor());
  Message* parent = &message;
  for (size_t i = 0; i + 1 < parts.size(); ++i) {
    ASSIGN_OR_RETURN(parent, OpenSection(key, parts[i], *parent));
  }
  if (parts.back().index) {
    ASSIGN_OR_RETURN(Message* const element, OpenSection(key, parts.back(), *parent));
    return SetElement(key, value, message, *element);
  }
  const FieldDescriptor* field = parts.back().field;
  parent->GetReflection()->ClearField(parent, field);
  if (value.empty()) return absl::OkStatus();

  std::vector<std::string_view> items = {value};
  if (field->is_repeated() && field->message_type() != nullptr) {
    const std::string text = absl::StrCat(field->name(), ": ", value);
    return MergeSections(key, "[{fields in braces}, {more}]", text, message, *parent);
  }
  if (field->is_repeated() && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    for (const std::string& item : SplitStringList(value)) parent->GetReflection()->AddString(parent, field, item);
    return absl::OkStatus();
  }
  if (field->is_repeated()) {
    const bool bracketed = value.front() == '[' && value.back() == ']';
    items = absl::StrSplit(bracketed ? value.substr(1, value.size() - 2) : value, ',', absl::SkipWhitespace());
  }
  for (const std::string_view item : items) {
    if (!ParseValue(*field, item, *parent)) return BadInput(key, " must be ", Expected(*field), ", not '", value, "'.");
  }
  return absl::OkStatus();
}

absl::Status ApplyOverrides(const std::vector<std::string>& overrides, Message& message) {
  for (const std::string_view text : overrides) {
    const size_t equals = text.find('=');
    if (equals == std::string_view::npos) {
      return BadInput("'", text, "' is neither a --flag nor a key=value override. See --help.");
    }
    RETURN_IF_ERROR(SetField(text.substr(0, equals), text.substr(equals + 1), message));
  }
  return absl::OkStatus();
}

void RewriteUrls(Message& message, const std::function<std::string(std::string_view)>& rewrite) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->options().GetExtension(is_url))
      reflection.SetString(&message, field, rewrite(reflection.GetString(message, field)));
    if (field->message_type() == nullptr) continue;
    for (int i = 0; i < (field->is_repeated() ? reflection.FieldSize(message, field) : 1); ++i) {
      RewriteUrls(*(field->is_repeated() ? reflection.MutableRepeatedMessage(&message, field, i)
                                         : reflection.MutableMessage(&message, field)),
                  rewrite);
    }
  }
}

bool KeyHasOption(std::string_view text, const google::protobuf::Descriptor& type, std::string_view option) {
  const FieldDescriptor* extension = type.file()->pool()->FindExtensionByName(absl::StrCat("dalle2.", option));
  const google::protobuf::Descriptor* section = &type;
  for (const std::string_view name : absl::StrSplit(text.substr(0, text.find('=')), '.')) {
    const std::optional<KeyPart> part = section == nullptr ? std::nullopt : FindPart(name, *section);
    if (!part) return false;
    if (google::protobuf::FieldOptions::GetReflection()->GetBool(part->field->options(), extension)) return true;
    section = part->field->message_type();
  }
  return false;
}

absl::Status CheckBounds(const Message& message) { return CheckBoundsUnder(message, ""); }

std::vector<std::string> LastingDifferences(const Message& before, const Message& now) {
  std::vector<std::string> found;
  for (const Difference& difference : Differences(before, now)) {
    if (!difference.may_change) found.push_back(difference.Describe());
  }
  return found;
}

}  // namespace dalle2
