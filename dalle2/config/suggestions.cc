#include "dalle2/config/suggestions.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Strings = std::vector<std::string>;

struct Synonyms {
  std::string_view keys;   // The ends of our keys, the likeliest first.
  std::string_view names;  // What PyTorch, diffusers, Lightning, DeepSpeed and the Python trainers call them.
};

constexpr Synonyms kSynonyms[] = {
    {"optimizer.lr", "lr learning_rate base_lr base_learning_rate max_lr peak_lr"},
    {"groups.lr_scale", "lr learning_rate lr_mult lr_multiplier lr_factor"},
    {"groups.parameters", "params"},
    {"optimizer.min_lr", "min_learning_rate final_lr end_lr eta_min"},
    {"optimizer.weight_decay", "wd weight_decay adam_weight_decay"},
    {"optimizer.beta1", "betas adam_beta1 momentum"},
    {"optimizer.beta2", "adam_beta2"},
    {"optimizer.eps", "eps epsilon adam_epsilon adam_eps"},
    {"optimizer.max_grad_norm",
     "max_grad_norm grad_clip clip_grad clip_grad_norm grad_clip_norm gradient_clipping gradient_clip_val max_norm"},
    {"optimizer.warmup_steps", "warmup_steps warmup lr_warmup_steps num_warmup_steps warmup_iters"},
    {"optimizer.cosine_decay_steps", "lr_scheduler lr_schedule scheduler lr_decay_steps decay_steps t_max"},
    {"train.global_batch_size", "batch_size batch bs train_batch_size total_batch_size"},
    {"train.batch_size_per_rank",
     "per_device_train_batch_size per_device_batch_size batch_size_per_gpu local_batch_size"},
    {"train.micro_batch_size",
     "gradient_accumulation_steps grad_accum grad_accum_steps accumulate_grad_batches train_micro_batch_size_per_gpu"},
    {"train.steps sampler.steps",
     "steps max_steps num_steps n_steps train_steps total_steps max_train_steps num_train_steps iters max_iters "
     "iterations"},
    {"train.epochs", "epochs num_epochs n_epochs max_epochs num_train_epochs"},
    {"train.precision", "amp mixed_precision dtype fp16 bf16"},
    {"train.init_from", "pretrained pretrained_model_name_or_path init_checkpoint finetune_from load_from"},
    {"train.freeze", "frozen freeze_layers"},
    {"seed", "random_seed manual_seed"},
    {"ema.beta", "ema_beta ema_decay ema_rate decay"},
    {"ema.enabled", "use_ema"},
    {"data.url", "dataset dataset_name data_dir data_path data_root train_data_dir image_folder path"},
    {"data.image_size", "image_size resolution img_size size res"},
    {"data.threads", "num_workers workers n_workers dataloader_num_workers"},
    {"data.prefetch", "prefetch_factor"},
    {"data.flip", "random_flip hflip horizontal_flip xflip"},
    {"data.shuffle_samples", "shuffle_buffer shuffle_buffer_size"},
    {"data.captions.column", "caption_column caption_col"},
    {"data.filter.min_side", "min_size min_image_size min_resolution"},
    {"validation.every_steps", "val_every eval_every eval_steps eval_interval validation_steps val_check_interval"},
    {"checkpoint.every_steps", "save_every save_steps save_interval save_every_n_steps checkpointing_steps"},
    {"checkpoint.keep_last", "save_total_limit checkpoints_total_limit keep_n_checkpoints max_to_keep"},
    {"log.every_steps", "log_every log_interval logging_steps log_every_n_steps"},
    {"grid.every_steps", "sample_every"},
    {"grid.pictures", "images num_images n_sample_images num_validation_images"},
    {"grid.prompts", "validation_prompt validation_prompts"},
    {"parallel.recompute", "gradient_checkpointing activation_checkpointing grad_checkpointing"},
    {"parallel.zero_stage", "zero zero_optimization fsdp"},
    {"sampler.cond_scale", "cond_scale guidance guidance_scale cfg cfg_scale"},
    {"sampler.steps", "num_inference_steps inference_steps sampling_steps sample_steps sample_timesteps"},
    {"diffusion.timesteps", "num_train_timesteps diffusion_steps"},
    {"diffusion.prediction diffusion.pred_objective", "prediction_type prediction pred_objective objective"},
    {"diffusion.beta_schedule diffusion.noise_schedule", "beta_schedule noise_schedule"},
    {"unet.dim net.dim dalle.dim vision.width text.width discrete.hidden_dim",
     "dim width hidden_size hidden_dim d_model model_channels base_channels"},
    {"unet.dim_mults", "channel_mult channel_mults ch_mult"},
    {"unet.num_resnet_blocks", "num_res_blocks layers_per_block"},
    {"net.depth dalle.depth vision.layers text.layers discrete.num_layers", "depth layers num_layers n_layers"},
    {"unet.attn_heads net.heads dalle.heads vision.heads text.heads", "heads num_heads n_heads num_attention_heads"},
};

Strings Words(std::string_view text) { return absl::StrSplit(text, ' '); }

// learningRate, learning-rate and learning_rate are one name.
std::string Letters(std::string_view name) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(name, {{"_", ""}, {"-", ""}}));
}

std::string_view NameOf(std::string_view key) { return key.substr(key.rfind('.') + 1); }
// With its last dot.
std::string_view SectionOf(std::string_view key) { return key.substr(0, key.rfind('.') + 1); }

bool HasName(const Synonyms& synonyms, std::string_view name) {
  return std::ranges::count(Words(synonyms.names), Letters(name), Letters) > 0;
}

std::string Suggest(std::string_view key) { return absl::StrCat(" Did you mean ", key, "?"); }

// Adds the keys of a section, of which `set` are the instances that the configs have.
void AddKeys(const Descriptor& type, const std::vector<const Message*>& set, const std::string& prefix, Strings& keys) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    std::vector<const Message*> sections;
    bool chose_another = false;
    for (const Message* message : set) {
      if (field.message_type() == nullptr || field.is_repeated()) break;
      const auto& reflection = *message->GetReflection();
      if (reflection.HasField(*message, &field)) {
        sections.push_back(&reflection.GetMessage(*message, &field));
      } else if (field.real_containing_oneof() != nullptr) {
        chose_another = chose_another || reflection.HasOneof(*message, field.real_containing_oneof());
      }
    }
    if (chose_another && sections.empty()) continue;
    const std::string key = absl::StrCat(prefix, field.name());
    keys.push_back(key);
    if (field.message_type() != nullptr) AddKeys(*field.message_type(), sections, key + ".", keys);
  }
}

// Of two keys whose names are equally near, the one that shares more sections with the typed key should win.
void SortByNearness(std::string_view typed, Strings& keys) {
  const std::set<std::string_view> typed_sections = absl::StrSplit(SectionOf(typed), '.', absl::SkipEmpty());
  const auto distance = [&](std::string_view key) {
    const std::vector<std::string_view> sections = absl::StrSplit(SectionOf(key), '.', absl::SkipEmpty());
    const auto shared = std::ranges::count_if(sections, [&](auto name) { return typed_sections.contains(name); });
    return std::pair(-shared, sections.size());
  };
  std::ranges::stable_sort(keys, std::less(), distance);
}

// The keys that `name` is a synonym of, the likeliest first.
Strings KeysCalled(std::string_view name, const Strings& keys) {
  Strings found;
  for (const Synonyms& synonyms : kSynonyms) {
    if (!HasName(synonyms, name)) continue;
    for (const std::string& end : Words(synonyms.keys)) {
      std::ranges::copy_if(keys, std::back_inserter(found),
                           [&](const std::string& key) { return key == end || key.ends_with("." + end); });
    }
  }
  return found;
}

// Neither `key` nor `keys` have indices.
std::string SuggestAmong(std::string_view key, Strings keys) {
  std::erase(keys, key);
  SortByNearness(key, keys);
  const std::string_view section = SectionOf(key);
  for (const std::string& known : keys) {
    if (Letters(known) == Letters(key)) return Suggest(known);
  }
  const Strings meant = KeysCalled(NameOf(key), keys);
  for (const std::string& known : meant) {
    if (absl::StrContains("." + known, absl::StrCat(".", section))) return Suggest(known);
  }
  // A longer name in the same section, as validation.every_steps is for validation.steps, beats a synonym elsewhere.
  for (const std::string& known : keys) {
    const bool is_longer = SectionOf(known) == section && known.ends_with(absl::StrCat("_", NameOf(key)));
    if (!meant.empty() && is_longer) return Suggest(known);
  }
  if (!meant.empty()) return Suggest(meant[0]);
  if (std::string hint = DidYouMean(key, keys); !hint.empty()) return hint;

  // A mistyped synonym. Short ones are near too many words.
  for (const Synonyms& synonyms : kSynonyms) {
    for (const std::string& name : Words(synonyms.names)) {
      if (name.size() < 8 || DidYouMean(NameOf(key), {name}).empty()) continue;
      if (const Strings found = KeysCalled(name, keys); !found.empty()) return Suggest(found[0]);
    }
  }
  return "";
}

// An unknown name within data.filter is most likely that of a field in the user's metadata.
std::string SuggestWithoutIndex(std::string_view key, Strings keys) {
  constexpr std::string_view kFilter = "data.filter.";
  if (SectionOf(key) != kFilter || std::ranges::count(keys, "data.filter.fields") == 0) return SuggestAmong(key, keys);
  std::erase_if(keys, [&](const std::string& known) { return SectionOf(known) != kFilter; });
  if (std::string hint = SuggestAmong(key, keys); !hint.empty()) return hint;
  return absl::StrCat(" To filter by a number in the metadata, set data.filter.fields to a list such as [{name: \"",
                      NameOf(key), "\" min: 5}].");
}

struct SplitKey {
  std::string plain;
  int index = 0;
};

// Both a[1].b and a.1.b are a.b with the index 1.
SplitKey WithoutIndex(std::string_view key) {
  SplitKey split;
  std::vector<std::string_view> names;
  for (const std::string_view part : absl::StrSplit(key, '.')) {
    const size_t bracket = part.find('[');
    const bool has_bracket = bracket != std::string_view::npos;
    int index = 0;
    const bool has_index =
        absl::SimpleAtoi(has_bracket ? absl::StripSuffix(part.substr(bracket + 1), "]") : part, &index);
    if (has_index) split.index = std::max(index, 0);
    if (has_bracket || !has_index) names.push_back(part.substr(0, bracket));
  }
  split.plain = absl::StrJoin(names, ".");
  return split;
}

// Adds the keys that are lists of sections.
void AddLists(const Descriptor& type, const std::string& prefix, Strings& lists) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    if (field.message_type() == nullptr) continue;
    const std::string key = absl::StrCat(prefix, field.name());
    if (field.is_repeated()) {
      lists.push_back(key);
    } else {
      AddLists(*field.message_type(), key + ".", lists);
    }
  }
}

Strings AllKeys(const std::vector<const Message*>& configs) {
  Strings keys;
  AddKeys(*configs[0]->GetDescriptor(), configs, "", keys);
  return keys;
}

}  // namespace

std::string SuggestKey(std::string_view key, const std::vector<const Message*>& configs,
                       const std::function<bool(std::string_view)>& takes) {
  Strings keys = AllKeys(configs);
  if (takes) std::erase_if(keys, std::not_fn(takes));
  const SplitKey typed = WithoutIndex(key);
  const bool is_known = std::ranges::count(keys, typed.plain) > 0;
  std::string hint = is_known ? Suggest(typed.plain) : SuggestWithoutIndex(typed.plain, keys);
  Strings lists;
  AddLists(*configs[0]->GetDescriptor(), "", lists);
  for (const std::string& list : lists)
    absl::StrReplaceAll({{absl::StrCat(" ", list, "."), absl::StrCat(" ", list, "[", typed.index, "].")}}, &hint);
  return hint == Suggest(key) ? "" : hint;
}

std::string SuggestKeyInFile(std::string_view key, const std::vector<const Message*>& configs) {
  return SuggestWithoutIndex(key, AllKeys(configs));
}

std::string SuggestName(std::string_view name, const std::vector<std::string>& known) {
  for (const Synonyms& synonyms : kSynonyms) {
    if (!HasName(synonyms, name)) continue;
    const auto same = std::ranges::find_if(known, [&](const std::string& other) { return HasName(synonyms, other); });
    if (same != known.end()) return Suggest(*same);
  }
  return DidYouMean(name, known);
}

}  // namespace dalle2
