#include "dalle2/compat/pickled_safetensors.h"

#include <cmath>
#include <map>

#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

struct ElementType {
  std::string_view storage;  // PyTorch's name.
  int bytes;
};

absl::StatusOr<const Pickled*> DescribeTensor(const SafetensorsEntry& entry, MadeValues& made) {
  static const std::map<std::string_view, ElementType> types = {
      {"F64", {"Double", 8}}, {"F32", {"Float", 4}}, {"F16", {"Half", 2}}, {"BF16", {"BFloat16", 2}},
      {"I64", {"Long", 8}},   {"I32", {"Int", 4}},   {"U8", {"Byte", 1}},  {"BOOL", {"Bool", 1}}};
  const auto type = types.find(entry.dtype);
  // TorchFile refuses a tensor with no storage if it is ever asked for.
  if (type == types.end()) return made.Add({.kind = Pickled::Kind::kCall, .text = "torch._utils._rebuild_tensor"});
  std::vector<const Pickled*> sizes(entry.shape.size());
  std::vector<const Pickled*> strides(entry.shape.size());
  double elements = 1;  // A damaged shape could overflow an integer.
  for (size_t i = entry.shape.size(); i-- > 0;) {
    sizes[i] = made.Integer(entry.shape[i]);
    strides[i] = made.Integer(static_cast<int64_t>(std::fmin(elements, 1e18)));
    elements *= entry.shape[i] < 0 ? NAN : static_cast<double>(entry.shape[i]);
  }
  if (elements * type->second.bytes != static_cast<double>(entry.bytes))
    return BadInput("it is damaged: ", entry.key, " does not fit its shape. Download or copy it again.");
  const Pickled* storage_type = made.String(absl::StrCat("torch.", type->second.storage, "Storage"));
  const Pickled* storage = made.Add(
      {.kind = Pickled::Kind::kReference, .items = {made.String("storage"), storage_type, made.String(entry.key)}});
  return made.Add({.kind = Pickled::Kind::kCall,
                   .text = "torch._utils._rebuild_tensor",
                   .items = {storage, made.Integer(0), made.List(sizes), made.List(strides)}});
}

const Pickled* FromJson(const nlohmann::json& json, MadeValues& made) {
  if (json.is_boolean()) return made.Integer(json.get<bool>() ? 1 : 0);
  if (json.is_number_integer()) return made.Integer(json.get<int64_t>());
  if (json.is_number()) return made.Add({.kind = Pickled::Kind::kReal, .real = json.get<double>()});
  if (json.is_string()) return made.String(json.get<std::string>());
  if (json.is_null()) return made.Add({});
  Pickled* container = made.Add({.kind = json.is_array() ? Pickled::Kind::kList : Pickled::Kind::kDict});
  for (const auto& [key, value] : json.items()) {
    if (json.is_array()) {
      container->items.push_back(FromJson(value, made));
    } else {
      made.Insert(*container, key, FromJson(value, made));
    }
  }
  return container;
}

}  // namespace

absl::StatusOr<const Pickled*> DescribeSafetensors(const SafetensorsFile& file, MadeValues& made) {
  Pickled* state_dict = made.Dict();
  for (const auto& [key, entry] : file.entries) {
    ASSIGN_OR_RETURN(const Pickled* tensor, DescribeTensor(entry, made));
    made.Insert(*state_dict, key, tensor);
  }
  Pickled* root = made.Dict();
  for (const auto& [key, text] : file.metadata) {
    if (key == "version" || key == "config" || key == "recipe") made.Insert(*root, key, made.String(text));
    if (key != "config") continue;
    // DALLE-pytorch keeps the parts of its config at the top of its files.
    const absl::StatusOr<nlohmann::json> config = ParseShallowJson(text);
    for (const char* part : {"hparams", "vae_params", "vae_class_name"}) {
      if (config.ok() && config->contains(part)) made.Insert(*root, part, FromJson(config->at(part), made));
    }
  }
  if (root->entries.empty()) return state_dict;
  made.Insert(*root, "model", state_dict);
  return root;
}

}  // namespace dalle2
