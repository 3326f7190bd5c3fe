#include "dalle2/compat/python_weights.h"

#include <array>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// A parameter of Python's network.
struct Key {
  std::string name;  // Ours.
  size_t dimensions;
};

constexpr std::string_view kCure = " Give the config that it was trained with.";
constexpr std::string_view kNamesFit = "dalle2/names_fit";
constexpr std::string_view kRotaryFrequencies = "rotary_emb.freqs";

absl::StatusOr<LazyTensor> Find(const TorchFile& file, const Pickled& value, const std::string& key,
                                const std::vector<int64_t>& shape) {
  if (value.kind == Pickled::Kind::kNone) return BadInput("it has no ", key, ".", kCure);
  if (!TorchFile::IsTensor(value)) return At(key, file.Tensor(value).status());
  if (TorchFile::Shape(value) != shape) {
    return BadInput(key, " is [", absl::StrJoin(TorchFile::Shape(value), ", "), "], and the config makes it [",
                    absl::StrJoin(shape, ", "), "].", kCure);
  }
  return [&file, &value, key]() -> absl::StatusOr<at::Tensor> {
    const absl::StatusOr<at::Tensor> tensor = file.Tensor(value);
    RETURN_IF_ERROR(At(key, tensor.status()));
    if (!tensor->isfinite().all().item<bool>()) return BadInput(key, " is not finite. Import an earlier checkpoint.");
    return tensor->to(at::kFloat);
  };
}

LazyTensor Zeros(const std::vector<int64_t>& shape) {
  return [shape] { return at::zeros(shape); };
}

// PyTorch and the trainers have stored counts both as numbers and as tensors.
std::optional<int64_t> Count(const TorchFile& file, const Pickled& value, int64_t index = 0) {
  if (value.kind == Pickled::Kind::kInteger) return std::max<int64_t>(value.integer, 0);
  const absl::StatusOr<at::Tensor> counts = file.Tensor(value);
  if (!counts.ok() || counts->numel() <= index) return std::nullopt;
  return counts->flatten()[index].to(at::kDouble).nan_to_num().clamp(0, 1e15).item<int64_t>();
}

// In the order of the network's parameters().
absl::StatusOr<std::vector<Key>> KeysOf(const Pickled& model, const Shapes& shapes, const PythonNames& names) {
  std::map<std::string, std::string, std::less<>> ours;
  for (const Shapes* known : {&shapes, &names.unused}) {
    for (const auto& [name, shape] : *known) {
      if (!names.absent.contains(name)) ours[names.key(name)] = name;
    }
  }
  const bool has_rotary =
      std::ranges::any_of(names.unused, [](const auto& unused) { return unused.first.ends_with(kRotaryFrequencies); });
  std::vector<Key> keys;
  for (const auto& [key, value] : model.entries) {
    std::string_view rest = key->text;
    if (!absl::ConsumePrefix(&rest, names.prefix) || names.ignores(rest)) continue;
    const auto found = ours.find(rest);
    if (found == ours.end() && rest.ends_with(kRotaryFrequencies) && has_rotary) continue;
    if (found == ours.end()) return BadInput("it has ", key->text, ", and the config's network does not.", kCure);
    keys.push_back({found->second, TorchFile::Shape(*value).size()});
  }
  if (keys.empty())
    return BadInput("it has no key that starts with ", names.prefix, " Give a file of the config's kind of model.");
  return keys;
}

absl::Status FindWeights(const TorchFile& file, const ModelLayout& layout, const PythonNames& names, Imported& out) {
  const Pickled& model = StateDictOf(file, names.model);
  const Pickled& ema = file.root()["ema"];
  const bool averages = layout.config.ema().enabled();
  if (ema.entries.empty() == averages) {
    out.notes.emplace_back(averages ? "it has no EMA, so that starts as a copy of the weights."
                                    : "its EMA is left out, as the config turns the EMA off.");
  }
  for (const auto& [name, shape] : layout.shapes) {
    const bool is_absent = names.absent.contains(name);
    const std::string key = names.prefix + names.key(name);
    ASSIGN_OR_RETURN(const LazyTensor weight, is_absent ? Zeros(shape) : Find(file, model[key], key, shape));
    out.in_file["weights/" + name] = weight;
    if (!averages) continue;
    const std::string averaged = names.ema_prefix + names.key(name);
    ASSIGN_OR_RETURN(out.in_file["ema/" + name],
                     is_absent || ema.entries.empty() ? weight : Find(file, ema[averaged], averaged, shape));
  }
  return absl::OkStatus();
}

absl::Status CheckSchedule(const TorchFile& file, const ModelLayout& layout, const PythonNames& names) {
  if (layout.alpha_bar.empty()) return absl::OkStatus();
  const std::string key = names.schedule + "alphas_cumprod";
  ASSIGN_OR_RETURN(const LazyTensor read,
                   Find(file, StateDictOf(file, names.model)[key], key, {std::ssize(layout.alpha_bar)}));
  ASSIGN_OR_RETURN(const at::Tensor theirs, read());
  if (at::allclose(theirs, at::tensor(layout.alpha_bar, at::kDouble).to(at::kFloat), 0, 2e-3)) return absl::OkStatus();
  return BadInput(key, " shows another noise schedule than the config's beta_schedule.", kCure);
}

// The optimizer's state is keyed by each parameter's place. With weight decay, the matrices are a group of their own.
// A frozen CLIP may come first in each group.
absl::Status FindAdam(const TorchFile& file, const Pickled& optimizer, const std::vector<Key>& keys,
                      const Shapes& shapes, Imported& out) {
  for (const auto& [name, shape] : shapes) out.in_file["adam_m/" + name] = out.in_file["adam_v/" + name] = Zeros(shape);
  out.state["trainer/updates"] = at::zeros({});
  const Pickled& state = optimizer["state"];
  if (state.entries.empty()) {
    out.notes.emplace_back("it has no optimizer state, so Adam would start afresh.");
    return absl::OkStatus();
  }
  const Pickled& groups = optimizer["param_groups"];
  std::array<size_t, 2> left = {groups.Item(0)["params"].items.size(), groups.Item(1)["params"].items.size()};
  int64_t updates = 0;
  for (const auto& [name, dimensions] : std::views::reverse(keys)) {
    const size_t group = groups.items.size() == 2 && dimensions < 2 ? 1 : 0;
    if (left[group] == 0) return BadInput("its optimizer has fewer parameters than its network.");
    const Pickled& own = state[groups.Item(group)["params"].Item(left[group] - 1).integer];
    // Newer rotary-embedding-torch makes them a frozen parameter, which has a place and no state. Older has a buffer.
    if (name.ends_with(kRotaryFrequencies) && !own.entries.empty()) continue;
    --left[group];
    const auto shape = shapes.find(name);
    if (shape == shapes.end() || own.entries.empty()) continue;
    for (const auto& [ours, theirs] : {std::pair{"adam_m/", "exp_avg"}, {"adam_v/", "exp_avg_sq"}}) {
      ASSIGN_OR_RETURN(out.in_file[ours + name],
                       Find(file, own[theirs], absl::StrCat(theirs, " of ", name), shape->second));
    }
    updates = std::max(updates, Count(file, own["step"]).value_or(0));
  }
  out.state["trainer/updates"].fill_(updates);
  return absl::OkStatus();
}

TensorMap ScheduleBuffers(const DiffusionConfig& config, const std::vector<double>& alpha_bar) {
  const at::Tensor now = at::tensor(alpha_bar, at::kDouble);
  const at::Tensor before = at::constant_pad_nd(now, {1, -1}, 1);
  const at::Tensor betas = 1 - now / before;
  const at::Tensor variance = betas * (1 - before) / (1 - now);
  return {{"betas", betas},
          {"alphas_cumprod", now},
          {"alphas_cumprod_prev", before},
          {"sqrt_alphas_cumprod", now.sqrt()},
          {"sqrt_one_minus_alphas_cumprod", (1 - now).sqrt()},
          {"log_one_minus_alphas_cumprod", (1 - now).log()},
          {"sqrt_recip_alphas_cumprod", now.rsqrt()},
          {"sqrt_recipm1_alphas_cumprod", (1 / now - 1).sqrt()},
          {"posterior_variance", variance},
          {"posterior_log_variance_clipped", variance.clamp_min(1e-20).log()},
          {"posterior_mean_coef1", betas * before.sqrt() / (1 - now)},
          {"posterior_mean_coef2", (1 - before) * (1 - betas).sqrt() / (1 - now)},
          {"p2_loss_weight", (config.p2_loss_weight_k() + now / (1 - now)).pow(-config.p2_loss_weight_gamma())}};
}

}  // namespace

const Pickled& StateDictOf(const TorchFile& file, std::string_view key) {
  return file.root()[key].entries.empty() ? file.root() : file.root()[key];
}

absl::StatusOr<Imported> ImportNetwork(const TorchFile& file, const ModelLayout& layout, const PythonNames& names) {
  ASSIGN_OR_RETURN(const std::vector<Key> keys, KeysOf(StateDictOf(file, names.model), layout.shapes, names));
  Imported out;
  absl::Status status = FindWeights(file, layout, names, out);
  if (status.ok()) status = CheckSchedule(file, layout, names);
  if (status.ok()) status = FindAdam(file, file.root()[names.optimizer], keys, layout.shapes, out);
  status.SetPayload(kNamesFit, {});
  RETURN_IF_ERROR(status);
  out.step = names.steps.empty() ? out.state["trainer/updates"].item<int64_t>()
                                 : Count(file, file.root()[names.steps], names.stage).value_or(0);
  return out;
}

bool NamesFit(const absl::Status& error) { return error.GetPayload(kNamesFit).has_value(); }

void AddSchedule(const std::string& prefix, const DiffusionConfig& config, const std::vector<double>& alpha_bar,
                 TensorMap& state) {
  for (const auto& [name, buffer] : ScheduleBuffers(config, alpha_bar)) state[prefix + name] = buffer.to(at::kFloat);
}

}  // namespace dalle2
