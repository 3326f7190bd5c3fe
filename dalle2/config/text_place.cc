#include "dalle2/config/text_place.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct IgnoredErrors : google::protobuf::io::ErrorCollector {
  void RecordError(int /*line*/, int /*column*/, std::string_view /*text*/) override {}
};

struct OpenSection {
  std::string name;
  int index = 0;                      // Among those of its name, for a list.
  std::string last_name;              // The last word within it, which names a section that opens next.
  std::map<std::string, int> opened;  // How many sections of each name it has had.
};

// The sections that are open at an error in `text`, from the outermost. The first is the file itself.
std::vector<OpenSection> SectionsAt(std::string_view text, int line, int column) {
  google::protobuf::io::ArrayInputStream stream(text.data(), static_cast<int>(text.size()));
  IgnoredErrors ignored;
  google::protobuf::io::Tokenizer tokens(&stream, &ignored);
  tokens.set_comment_style(google::protobuf::io::Tokenizer::SH_COMMENT_STYLE);
  std::vector<OpenSection> open(1);
  // The parser reports the token after the word that it does not know.
  while (tokens.Next() && std::pair(tokens.current().line + 1, tokens.current().column + 1) < std::pair(line, column)) {
    const std::string& token = tokens.current().text;
    OpenSection& section = open.back();
    if (tokens.current().type == google::protobuf::io::Tokenizer::TYPE_IDENTIFIER) {
      section.last_name = token;
    } else if (token == "{" || token == "<") {
      open.push_back({.name = section.last_name, .index = section.opened[section.last_name]++});
    } else if ((token == "}" || token == ">") && open.size() > 1) {
      open.pop_back();
    }
  }
  return open;
}

// A recipe holds configs, and a key is named from the config that it is in.
bool IsConfig(const Message& message) { return message.GetDescriptor()->full_name() == "dalle2.Config"; }

void AddConfigs(const Message& message, std::vector<const Message*>& configs) {
  if (IsConfig(message)) return configs.push_back(&message);
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) AddConfigs(reflection.GetMessage(message, field), configs);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i)
      AddConfigs(reflection.GetRepeatedMessage(message, field, i), configs);
  }
}

}  // namespace

TextPlace FindPlace(std::string_view text, int line, int column, const Message& whole) {
  const std::vector<OpenSection> open = SectionsAt(text, line, column);
  TextPlace place = {.configs = {&whole}};
  const Message* section = &whole;
  for (size_t depth = 1; depth < open.size(); ++depth) {
    const auto& reflection = *section->GetReflection();
    const FieldDescriptor* field = section->GetDescriptor()->FindFieldByName(open[depth].name);
    if (field == nullptr || field->message_type() == nullptr) break;
    if (field->is_repeated() && open[depth].index >= reflection.FieldSize(*section, field)) break;
    section = field->is_repeated() ? &reflection.GetRepeatedMessage(*section, field, open[depth].index)
                                   : &reflection.GetMessage(*section, field);
    absl::StrAppend(&place.prefix, field->name(), ".");
    if (!IsConfig(*section)) continue;
    place = {.configs = {section}};
    // What all stages share has no model of its own.
    if (!section->GetReflection()->HasOneof(*section, section->GetDescriptor()->FindOneofByName("model")))
      AddConfigs(whole, place.configs);
  }
  place.section = section->GetDescriptor();
  return place;
}

}  // namespace dalle2
