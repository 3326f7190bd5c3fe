#include "dalle2/compat/dalle_files.h"

#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"

namespace dalle2 {
namespace {

using Dict = c10::impl::GenericDict;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr std::string_view kVersion = "1.6.6";

// As an override spells it.
std::string Spelt(const Pickled& value, int depth = 0) {
  if (value.kind == Pickled::Kind::kInteger) return absl::StrCat(value.integer);
  if (value.kind == Pickled::Kind::kReal) return absl::StrFormat("%.17g", value.real);
  if (value.kind != Pickled::Kind::kList || depth > 0) return value.text;
  return absl::StrJoin(value.items, ",", [](std::string* out, const Pickled* item) { *out += Spelt(*item, 1); });
}

// The script names shared layers by any text.
std::string Numbered(const Pickled& ids) {
  std::map<std::string, size_t> numbers;
  return absl::StrJoin(ids.items, ",", [&](std::string* out, const Pickled* id) {
    absl::StrAppend(out, numbers.emplace(Spelt(*id), numbers.size()).first->second);
  });
}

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

Dict DictOf(const std::vector<std::pair<std::string, c10::IValue>>& entries) {
  Dict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, value] : entries) dict.insert(key, value);
  return dict;
}

// The fields that Python's class has too.
Dict Hparams(const Message& message, const std::set<std::string_view>& only_ours) {
  Dict dict = DictOf({});
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (!only_ours.contains(field->name())) dict.insert(std::string(field->name()), ValueOf(message, field));
  }
  return dict;
}

Dict VaeHparams(const Config& config) {
  Dict dict = Hparams(config.vae().discrete(), {"anneal_rate", "temp_min"});
  dict.insert("image_size", config.data().image_size());
  return dict;
}

Config ScriptDefaults(std::string_view own) {
  Config config;
  CHECK_EQ(ParseText(absl::StrCat("ema { enabled: false } ", own), "", config), absl::OkStatus());
  config.mutable_train()->set_epochs(20);
  config.mutable_optimizer()->set_weight_decay(0);
  config.mutable_optimizer()->set_beta2(0.999);
  return config;
}

}  // namespace

absl::StatusOr<Config> VaeConfigOf(const Pickled& hparams) {
  Config config = ScriptDefaults(
      "vae { discrete {} } data { image_size: 256 } train { batch_size_per_rank: 8 } optimizer { lr: 1e-3 "
      "half_life_steps: 3431 max_grad_norm: 0 }");
  for (const auto& [key, value] : hparams.entries) {
    RETURN_IF_ERROR(
        At("its VAE's hparams",
           SetField((key->text == "image_size" ? "data." : "vae.discrete.") + key->text, Spelt(*value), config)));
  }
  RETURN_IF_ERROR(CheckBounds(config));
  return config;
}

absl::StatusOr<Config> DalleConfigOf(const Pickled& hparams) {
  // Where the file is silent, it is the class that decides.
  Config config = ScriptDefaults(
      "dalle { num_text_tokens: 10000 shift_tokens: true rotary_emb: true } train { batch_size_per_rank: 4 } optimizer "
      "{ lr: 3e-4 }");
  for (const auto& [key, value] : hparams.entries) {
    const std::string& name = key->text;
    if (name == "vae" || name == "sparse_attn" || name == "optimize_for_inference") continue;  // They change no result.
    RETURN_IF_ERROR(
        At("its hparams",
           SetField("dalle." + name, name.starts_with("shared_") ? Numbered(*value) : Spelt(*value), config)));
  }
  return config;
}

absl::StatusOr<Imported> ImportDalle(const TorchFile& file, const ModelLayout& layout) {
  const auto ignores = [&](std::string_view name) {
    return name.starts_with("vae.") || name == "transformer.pos_emb" || name.ends_with(".master_layout") ||
           layout.aliases.contains(std::string(name));
  };
  ASSIGN_OR_RETURN(Imported imported, ImportNetwork(file, layout,
                                                    {.optimizer = "opt_state",
                                                     .project = "DALLE-pytorch",
                                                     .version = std::string(kVersion),
                                                     .model = "weights",
                                                     .ignores = ignores}));
  if (std::ranges::count(layout.config.dalle().attn_types(), DalleConfig::sparse) > 0)
    imported.notes.emplace_back(
        "its sparse layers saw other random blocks under DeepSpeed than they do here. Train them on for a while.");
  return imported;
}

c10::IValue VaeCheckpoint(const Config& config, const TensorMap& weights) {
  return DictOf({{"hparams", VaeHparams(config)}, {"weights", DictOf({weights.begin(), weights.end()})}});
}

c10::IValue DalleCheckpoint(const Config& config, const Config& vae, const TensorMap& state) {
  const char* pretrained = vae.vae().has_openai() ? "OpenAIDiscreteVAE" : "VQGanVAE";
  const bool discrete = !vae.vae().has_openai() && !vae.vae().has_vqgan();
  return DictOf(
      {{"hparams", Hparams(config.dalle(), {"num_image_tokens", "image_fmap_size", "null_cond_prob", "sampler"})},
       {"vae_params", discrete ? c10::IValue(VaeHparams(vae)) : c10::IValue()},
       {"vae_class_name", discrete ? "DiscreteVAE" : pretrained},
       {"version", std::string(kVersion)},
       {"epoch", 0},
       {"weights", DictOf({state.begin(), state.end()})}});
}

}  // namespace dalle2
