#include "dalle2/compat/hparams.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/config/fields.h"

namespace dalle2 {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

c10::IValue ValueOf(const Message& message, const FieldDescriptor* field) {
  const auto& get = *message.GetReflection();
  if (field->is_repeated()) {
    std::vector<c10::IValue> items;
    items.reserve(get.FieldSize(message, field));
    for (int i = 0; i < get.FieldSize(message, field); ++i) {
      items.push_back(field->enum_type() == nullptr
                          ? c10::IValue(get.GetRepeatedInt32(message, field, i))
                          : c10::IValue(std::string(get.GetRepeatedEnum(message, field, i)->name())));
    }
    return c10::ivalue::Tuple::create(items);
  }
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) return get.GetBool(message, field);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) return get.GetDouble(message, field);
  return get.GetInt32(message, field);
}

}  // namespace

PythonDict DictOf(const std::vector<std::pair<std::string, c10::IValue>>& entries) {
  PythonDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, value] : entries) dict.insert(key, value);
  return dict;
}

PythonDict Hparams(const Message& message, const std::set<std::string_view>& only_ours) {
  PythonDict dict = DictOf({});
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (!only_ours.contains(field->name())) dict.insert(std::string(field->name()), ValueOf(message, field));
  }
  return dict;
}

std::string AsOverride(const Pickled& value, int depth) {
  if (value.kind == Pickled::Kind::kInteger) return absl::StrCat(value.integer);
  if (value.kind == Pickled::Kind::kReal) return absl::StrFormat("%.17g", value.real);
  if (value.kind != Pickled::Kind::kList || depth > 0) return value.text;
  return absl::StrJoin(value.items, ",", [](std::string* out, const Pickled* item) { *out += AsOverride(*item, 1); });
}

Config ScriptDefaults(std::string_view own) {
  Config config;
  CHECK_EQ(ParseText(absl::StrCat("ema { enabled: false } ", own), "", config), absl::OkStatus());
  config.mutable_train()->set_epochs(20);
  config.mutable_optimizer()->set_weight_decay(0);
  config.mutable_optimizer()->set_beta2(0.999);
  return config;
}

}  // namespace dalle2
