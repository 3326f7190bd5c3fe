#include "dalle2/compat/export_plan.h"

#include "absl/strings/str_cat.h"
#include "dalle2/config/options.pb.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

Json ValueOf(const Message& message, const FieldDescriptor* field) {
  const auto& get = *message.GetReflection();
  if (field->enum_type() != nullptr) return std::string(get.GetEnum(message, field)->name());
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) return get.GetBool(message, field);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) return get.GetDouble(message, field);
  return get.GetInt32(message, field);
}

Json ItemOf(const Message& message, const FieldDescriptor* field, int index) {
  const auto& get = *message.GetReflection();
  if (field->enum_type() != nullptr) return std::string(get.GetRepeatedEnum(message, field, index)->name());
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) return get.GetRepeatedBool(message, field, index);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) return get.GetRepeatedDouble(message, field, index);
  return get.GetRepeatedInt32(message, field, index);
}

// An unset count that cannot be 0 is Python's None.
bool IsLeftOpen(const Message& message, const FieldDescriptor* field) {
  const bool has_value = message.GetReflection()->HasField(message, field) || field->has_default_value();
  return !has_value && field->options().GetExtension(at_least) > 0;
}

}  // namespace

Json FieldsAsJson(const Message& message, const std::set<std::string_view>& left_out) {
  const auto& get = *message.GetReflection();
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (left_out.contains(field->name()) || field->message_type() != nullptr) continue;
    const std::string key(field->name());
    if (field->is_repeated()) {
      for (int index = 0; index < get.FieldSize(message, field); ++index)
        object[key].push_back(ItemOf(message, field, index));
    } else if (!IsLeftOpen(message, field)) {
      object[key] = ValueOf(message, field);
    }
  }
  return object;
}

Json ListsByKey(const std::vector<Json>& stages) {
  Json lists = Json::object();
  for (const Json& stage : stages) {
    for (const auto& [key, value] : stage.items()) lists[key].push_back(value);
  }
  return lists;
}

Json FirstByKey(const std::vector<Json>& stages, std::vector<std::string>& differences) {
  const Json lists = ListsByKey(stages);
  Json first = Json::object();
  for (const auto& [key, values] : lists.items()) {
    first[key] = values[0];
    if (std::count(values.begin(), values.end(), values[0]) == std::ssize(values)) continue;
    differences.push_back(absl::StrCat("Python has one ", key, " for all stages, and these have ", values.dump(),
                                       ", of which it would get the first."));
  }
  return first;
}

}  // namespace dalle2
