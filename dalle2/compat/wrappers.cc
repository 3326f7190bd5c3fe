#include "dalle2/compat/wrappers.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Names = std::vector<std::string>;

// The attributes under which DistributedDataParallel, torch.compile, FSDP and checkpoint_wrapper keep a module.
constexpr std::array kWrapperNames = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"};
// The keys under which the Python trainers keep their state_dict, and those that other programs usually choose.
constexpr std::array kTrainersKeys = {"model", "weights"};
constexpr std::array kUsualKeys = {"model", "weights", "module", "state_dict", "model_state_dict", "model_state"};
// What describes the model, in whichever dict it stands. DALLE-pytorch adds its own to DeepSpeed's file.
constexpr std::array kDescriptions = {"version",    "config",         "recipe",      "hparams",
                                      "vae_params", "vae_class_name", "imagen_type", "imagen_params"};
// The attributes under which the trainers keep their moving averages.
constexpr std::array kAverages = {"ema_unets.", "ema_diffusion_prior."};
constexpr int kDeepestWrapper = 3;

// Most of its entries are tensors with a parameter's dotted name.
bool IsStateDict(const Pickled& value) {
  const auto is_parameter = [](const auto& entry) {
    return absl::StrContains(entry.first->text, '.') && entry.second->text.starts_with("torch._utils._rebuild");
  };
  return 2 * std::ranges::count_if(value.entries, is_parameter) > std::ssize(value.entries);
}

struct Found {
  std::string path;       // As Python indexes it, such as ['checkpoint']['model'].
  const Pickled* holder;  // The dict that has it under `key`.
  std::string key;
};

void FindStateDicts(const Pickled& holder, const std::string& path, int depth, std::set<const Pickled*>& seen,
                    std::vector<Found>& found) {
  for (const auto& [key, value] : holder.entries) {
    if (key->kind != Pickled::Kind::kString || !seen.insert(value).second) continue;
    const std::string own_path = absl::StrCat(path, "['", key->text, "']");
    if (IsStateDict(*value)) {
      found.push_back({own_path, &holder, key->text});
    } else if (depth < kDeepestWrapper) {
      FindStateDicts(*value, own_path, depth + 1, seen, found);
    }
  }
}

// It is empty if there is none.
absl::StatusOr<std::optional<Found>> ChooseStateDict(const Pickled& saved) {
  for (const char* key : kTrainersKeys) {
    if (IsStateDict(saved[key])) return Found{absl::StrCat("['", key, "']"), &saved, key};
  }
  std::set<const Pickled*> seen;
  std::vector<Found> all;
  FindStateDicts(saved, "", 1, seen, all);
  std::vector<Found> usual;
  std::ranges::copy_if(all, std::back_inserter(usual),
                       [](const Found& found) { return absl::c_linear_search(kUsualKeys, found.key); });
  if (all.empty()) return std::nullopt;
  if (all.size() == 1) return all[0];
  if (usual.size() == 1) return usual[0];
  Names paths;
  std::ranges::transform(all, std::back_inserter(paths), &Found::path);
  return BadInput("it holds several state_dicts, under ", absl::StrJoin(paths, " and "),
                  ". Save the one that you want alone, as in torch.save(torch.load(FILE)", paths[0], ", 'one.pt').");
}

absl::StatusOr<const Pickled*> WithPlainKeys(const Pickled& state_dict, MadeValues& made) {
  Pickled* plain = made.Dict();
  std::map<std::string, std::string> saved_as;
  for (const auto& [key, value] : state_dict.entries) {
    const auto [earlier, is_new] = saved_as.emplace(WithoutWrapperNames(key->text), key->text);
    if (!is_new) return BadInput("it has both ", earlier->second, " and ", key->text, ". Save it with one of them.");
    made.Insert(*plain, earlier->first, value);
  }
  return plain;
}

// What stands before the keys of each Decoder, Imagen and DiffusionPrior. One parameter tells each of them.
std::set<std::string> ModelPrefixes(const Pickled& state_dict) {
  std::set<std::string> prefixes;
  for (const auto& [key, value] : state_dict.entries) {
    const std::string dotted = "." + key->text;
    size_t length = std::string::npos;
    if (dotted.ends_with(".null_text_embed")) length = dotted.rfind(".unets.");
    if (dotted.ends_with(".net.learned_query")) length = dotted.rfind(".net.");
    const auto is_in_key = [&](const char* average) { return absl::StrContains(dotted, average); };
    if (length != std::string::npos && std::ranges::none_of(kAverages, is_in_key))
      prefixes.insert(key->text.substr(0, length));
  }
  return prefixes;
}

const Pickled* PartUnder(const std::string& prefix, const Pickled& state_dict, MadeValues& made) {
  Pickled* part = made.Dict();
  for (const auto& [key, value] : state_dict.entries) {
    if (key->text.starts_with(prefix)) made.Insert(*part, key->text.substr(prefix.size()), value);
  }
  return part;
}

// Returns the model's own part of a state_dict. If that is a trainer's, `root` gets its EMA and its step.
absl::StatusOr<const Pickled*> ModelIn(const Pickled& state_dict, Pickled& root, MadeValues& made, Names& notes) {
  const std::set<std::string> prefixes = ModelPrefixes(state_dict);
  if (prefixes.empty() || prefixes.contains("")) return &state_dict;
  const std::string& prefix = *prefixes.begin();
  if (prefixes.size() > 1) {
    return BadInput("its state_dict holds several models, whose keys start with '", absl::StrJoin(prefixes, "' and '"),
                    "'. Save only the keys of the one that you want, as in {k: v for k, v in state_dict.items() if "
                    "k.startswith('",
                    prefix, "')}.");
  }
  notes.push_back(absl::StrCat("the model is read from the keys that start with '", prefix, "'."));
  // Such as "trainer." for "trainer.decoder.", and "" for "decoder.".
  const std::string owner = prefix.substr(0, prefix.rfind('.', prefix.size() - 2) + 1);
  for (const char* average : kAverages) {
    if (const Pickled* ema = PartUnder(owner + average, state_dict, made); !ema->entries.empty())
      made.Insert(root, "ema", ema);
  }
  for (const char* count : {"step", "steps"}) {
    if (const Pickled& steps = state_dict[owner + count]; steps.kind != Pickled::Kind::kNone)
      made.Insert(root, count, &steps);
  }
  return PartUnder(prefix, state_dict, made);
}

// Adds what stands beside the state_dict. Another program's optimizer and EMA have an order and names of their own.
absl::Status AddNeighbours(const Found& found, Pickled& root, MadeValues& made, Names& notes) {
  const auto has = [&](const char* key) { return (*found.holder)[key].kind != Pickled::Kind::kNone; };
  // Every trainer writes its version, but for the older ones of DALLE-pytorch, which write their hparams.
  const bool is_trainers =
      absl::c_linear_search(kTrainersKeys, found.key) && (has("version") || (found.key == "weights" && has("hparams")));
  Names left_out;
  for (const auto& [key, value] : found.holder->entries) {
    if (key->text == found.key || value->kind == Pickled::Kind::kNone) continue;
    const bool is_placeholder = absl::c_linear_search(kTrainersKeys, key->text);
    if (is_placeholder || (!is_trainers && !absl::c_linear_search(kDescriptions, key->text))) {
      left_out.push_back(key->text);
      continue;
    }
    ASSIGN_OR_RETURN(const Pickled* plain, IsStateDict(*value) ? WithPlainKeys(*value, made) : value);
    root.entries.emplace_back(key, plain);
  }
  if (!left_out.empty()) {
    notes.push_back(absl::StrCat("the weights are read from its ", found.path,
                                 ". These keys beside them are not read: ", absl::StrJoin(left_out, ", "), "."));
  }
  return absl::OkStatus();
}

}  // namespace

std::string WithoutWrapperNames(std::string_view key) {
  std::vector<std::string_view> parts = absl::StrSplit(key, '.');
  std::erase_if(parts, [](std::string_view part) { return absl::c_linear_search(kWrapperNames, part); });
  return absl::StrJoin(parts, ".");
}

absl::StatusOr<const Pickled*> Unwrap(const Pickled& saved, MadeValues& made, Names& notes) {
  Pickled* root = made.Dict();
  const Pickled* state_dict = &saved;
  if (!IsStateDict(saved)) {
    ASSIGN_OR_RETURN(const std::optional<Found> found, ChooseStateDict(saved));
    if (!found) return &saved;
    RETURN_IF_ERROR(AddNeighbours(*found, *root, made, notes));
    state_dict = &(*found->holder)[found->key];
  }
  ASSIGN_OR_RETURN(const Pickled* plain, WithPlainKeys(*state_dict, made));
  ASSIGN_OR_RETURN(const Pickled* model, ModelIn(*plain, *root, made, notes));
  // Another training loop may keep settings of its own under "hparams".
  const bool is_vqgan = (*model)["quant_conv.weight"].kind != Pickled::Kind::kNone;
  if (is_vqgan || !ModelPrefixes(*model).empty())
    std::erase_if(root->entries, [](const auto& entry) { return entry.first->text == "hparams"; });
  if (root->entries.empty()) return model;
  const bool is_dalle_pytorchs = !(*root)["hparams"].entries.empty();
  made.Insert(*root, is_dalle_pytorchs ? "weights" : "model", model);
  return root;
}

}  // namespace dalle2
