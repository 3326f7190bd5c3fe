#include "dalle2/compat/python_weights.h"

#include <array>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Keys = std::vector<std::pair<std::string, int64_t>>;  // With their numbers of dimensions.

constexpr std::string_view kCure = " Give the config that it was trained with.";

absl::StatusOr<at::Tensor> Read(const TorchFile& file, const Pickled& value, const std::string& key,
                                at::IntArrayRef shape) {
  if (value.kind == Pickled::Kind::kNone) return BadInput("it has no ", key, ".", kCure);
  const absl::StatusOr<at::Tensor> tensor = file.Tensor(value);
  RETURN_IF_ERROR(At(key, tensor.status()));
  if (tensor->sizes() != shape) {
    return BadInput(key, " is [", absl::StrJoin(tensor->sizes(), ", "), "], and the config makes it [",
                    absl::StrJoin(shape, ", "), "].", kCure);
  }
  if (!tensor->isfinite().all().item<bool>()) return BadInput(key, " is not finite. Import an earlier checkpoint.");
  return tensor->to(at::kFloat);
}

// A prior's file holds a packaging.Version, in whose state the release is the first list of numbers.
std::string VersionOf(const Pickled& value, int depth = 0) {
  if (value.kind == Pickled::Kind::kString) return depth == 0 ? value.text : "";
  const auto is_number = [](const Pickled* item) { return item->kind == Pickled::Kind::kInteger; };
  if (!value.items.empty() && std::ranges::all_of(value.items, is_number)) {
    return absl::StrJoin(value.items, ".",
                         [](std::string* out, const Pickled* item) { absl::StrAppend(out, item->integer); });
  }
  std::vector<const Pickled*> parts = value.items;
  if (value.state != nullptr) parts.push_back(value.state);
  for (const auto& entry : value.entries) parts.push_back(entry.second);
  for (size_t i = 0; i < std::min<size_t>(parts.size(), 16) && depth < 4; ++i) {
    if (std::string version = VersionOf(*parts[i], depth + 1); !version.empty()) return version;
  }
  return "";
}

// In the order of the network's parameters().
absl::StatusOr<Keys> KeysOf(const TorchFile& file, const Pickled& model, const Shapes& shapes,
                            const PythonNames& names) {
  Keys keys;
  for (const auto& [key, value] : model.entries) {
    std::string_view rest = key->text;
    if (!absl::ConsumePrefix(&rest, names.prefix) || names.ignores(rest)) continue;
    const std::string name(rest);
    if (!shapes.contains(name) && !names.unused.contains(name)) {
      if (name.ends_with("rotary_emb.freqs") && !names.unused.empty()) continue;
      return BadInput("it has ", key->text, ", and the config's network does not.", kCure);
    }
    ASSIGN_OR_RETURN(const at::Tensor tensor, file.Tensor(*value));
    keys.emplace_back(name, tensor.dim());
  }
  if (keys.empty())
    return BadInput("it has no key that starts with ", names.prefix, " Give a file of the config's kind of model.");
  return keys;
}

// The optimizer's state is keyed by each parameter's place. With weight decay, the matrices are a group of their own.
// A frozen CLIP may come first in each group.
absl::Status ImportAdam(const TorchFile& file, const Pickled& optimizer, const Keys& keys, const Shapes& shapes,
                        Imported& out) {
  const Pickled& state = optimizer["state"];
  if (state.entries.empty()) out.notes.emplace_back("it has no optimizer state, so Adam would start afresh.");
  const Pickled& groups = optimizer["param_groups"];
  std::array<size_t, 2> left = {groups.Item(0)["params"].items.size(), groups.Item(1)["params"].items.size()};
  out.state["trainer/updates"] = at::zeros({});
  for (const auto& [name, dimensions] : std::views::reverse(keys)) {
    const size_t group = groups.items.size() == 2 && dimensions < 2 ? 1 : 0;
    if (left[group] == 0 && !state.entries.empty())
      return BadInput("its optimizer has fewer parameters than its network.");
    const Pickled& own = state[groups.Item(group)["params"].Item(--left[group]).integer];
    const auto shape = shapes.find(name);
    if (shape == shapes.end()) continue;
    for (const auto& [ours, theirs] : {std::pair{"adam_m/", "exp_avg"}, {"adam_v/", "exp_avg_sq"}}) {
      at::Tensor& moment = out.state[ours + name] = at::zeros({}).expand(shape->second);
      if (own.entries.empty()) continue;
      ASSIGN_OR_RETURN(moment, Read(file, own[theirs], absl::StrCat(theirs, " of ", name), shape->second));
    }
    // A number before PyTorch 1.12, and a tensor since.
    const at::Tensor count = file.Tensor(own["step"]).value_or(at::full({}, own["step"].integer)).to(at::kFloat).sum();
    out.state["trainer/updates"] = at::maximum(out.state["trainer/updates"], count);
  }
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

absl::StatusOr<Imported> ImportNetwork(const TorchFile& file, const ModelLayout& layout, const PythonNames& names) {
  const Pickled& root = file.root();
  const bool bare = root[names.model].entries.empty();
  const Pickled& model = bare ? root : root[names.model];
  // The mathematics has changed under the same keys between releases, so matching keys prove nothing.
  const std::string version = VersionOf(root["version"]);
  if (!bare && version != names.version) {
    return BadInput("it was saved by ", names.project, " '", version, "', and only ", names.version,
                    " has been tested. If that release loads it and samples well, save it again from there.");
  }
  ASSIGN_OR_RETURN(const Keys keys, KeysOf(file, model, layout.shapes, names));
  Imported out;
  if (bare)
    out.notes.push_back(
        absl::StrCat("it names no version, and is read as ", names.project, " ", names.version, " would read it."));

  const Pickled& ema = root["ema"];
  const bool averages = layout.config.ema().enabled();
  if (ema.entries.empty() == averages) {
    out.notes.emplace_back(averages ? "it has no EMA, so that starts as a copy of the weights."
                                    : "its EMA is left out, as the config turns the EMA off.");
  }
  for (const auto& [name, shape] : layout.shapes) {
    const std::string key = names.prefix + name;
    ASSIGN_OR_RETURN(out.state["weights/" + name], Read(file, model[key], key, shape));
    if (!averages) continue;
    const std::string averaged = names.ema_prefix + name;
    const auto& ema_entry = ema.entries.empty() ? model[key] : ema[averaged];
    ASSIGN_OR_RETURN(out.state["ema/" + name], Read(file, ema_entry, averaged, shape));
  }

  if (!layout.alpha_bar.empty()) {
    const at::Tensor schedule = at::tensor(layout.alpha_bar, at::kDouble).to(at::kFloat);
    const std::string schedule_key = names.schedule + "alphas_cumprod";
    ASSIGN_OR_RETURN(const at::Tensor theirs, Read(file, model[schedule_key], schedule_key, schedule.sizes()));
    if (!at::allclose(theirs, schedule, 0, 2e-3))
      return BadInput("its noise schedule is not the config's beta_schedule.", kCure);
  }

  RETURN_IF_ERROR(ImportAdam(file, root[names.optimizer], keys, layout.shapes, out));
  if (const absl::StatusOr<at::Tensor> steps = file.Tensor(root[names.steps]);
      steps.ok() && steps->numel() > names.stage) {
    out.step = std::max<int64_t>(steps->flatten()[names.stage].item<int64_t>(), 0);
  } else if (names.steps.empty()) {
    out.step = out.state["trainer/updates"].item<int64_t>();
  }
  return out;
}

void AddSchedule(const std::string& prefix, const DiffusionConfig& config, const std::vector<double>& alpha_bar,
                 TensorMap& state) {
  for (const auto& [name, buffer] : ScheduleBuffers(config, alpha_bar)) state[prefix + name] = buffer.to(at::kFloat);
}

}  // namespace dalle2
