#include "dalle2/training/rehearsal.h"

#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/tracking/progress.h"

namespace dalle2 {
namespace {

constexpr std::array<std::string_view, 3> kKindNames = {"flip_weights", "flip_gradients", "slow"};

// Of the first element. `bit` counts as in a float, and a 16-bit value has only the upper half of those.
void FlipBit(const at::Tensor& values, int bit) {
  const at::Tensor first = values.as_strided({1}, {1});
  if (values.element_size() == 2) {
    first.view(at::kShort).bitwise_xor_(static_cast<int16_t>(1U << std::max(bit - 16, 0)));
  } else {
    first.view(at::kInt).bitwise_xor_(static_cast<int32_t>(1U << bit));
  }
}

void WaitFor(at::Device device) {
  if (!device.is_cpu()) at::zeros({}, device).item();
}

}  // namespace

absl::StatusOr<Rehearsal> Rehearsal::Parse(std::string_view text) {
  const std::vector<std::string_view> words = absl::StrSplit(text, ',');
  const auto kind = std::ranges::find(kKindNames, words[0]) - kKindNames.begin();
  if (kind == std::ssize(kKindNames))
    return BadInput("it must begin with flip_weights, flip_gradients or slow, and not with '", words[0], "'.");
  Rehearsal rehearsal;
  rehearsal.kind_ = static_cast<Kind>(kind);
  for (size_t i = 1; i < words.size(); ++i) RETURN_IF_ERROR(rehearsal.Set(words[i]));
  if (rehearsal.node_.empty() && rehearsal.local_rank_ < 0)
    return BadInput("it names no device. Add local_rank=N, node=NAME, or both.");
  return rehearsal;
}

absl::Status Rehearsal::Set(std::string_view setting) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(setting, absl::MaxSplits('=', 1));
  const auto [key, value] = parts;
  const auto require = [&](bool is_valid, std::string_view wanted) {
    return is_valid ? absl::OkStatus() : BadInput(key, " must be ", wanted, ", and not '", value, "'.");
  };
  if (key == "node") {
    node_ = value;
    return require(!value.empty(), "a node's name");
  }
  if (key == "local_rank") return require(absl::SimpleAtoi(value, &local_rank_) && local_rank_ >= 0, "0 or more");
  if (key == "step") return require(absl::SimpleAtoi(value, &first_step_) && first_step_ >= 1, "1 or more");
  const bool slows = kind_ == Kind::kSlow;
  if (key == "bit" && !slows) return require(absl::SimpleAtoi(value, &bit_) && bit_ >= 0 && bit_ < 32, "0 to 31");
  if (key == "factor" && slows)
    return require(absl::SimpleAtod(value, &factor_) && factor_ > 1 && factor_ <= 1000, "above 1 and at most 1000");
  return BadInput("it has no key '", key, "'. The keys are node, local_rank, step and ", slows ? "factor." : "bit.");
}

bool Rehearsal::Names(const RankPlace& place) const {
  // Ranks that no launcher has started are all on one node.
  const int local_rank = place.local_rank >= 0 ? place.local_rank : place.rank;
  return (node_.empty() || node_ == place.node) && (local_rank_ < 0 || local_rank_ == local_rank);
}

std::string Rehearsal::Describe() const {
  if (kind_ == Kind::kFlipWeights) return absl::StrCat("flips bit ", bit_, " of a weight before step ", first_step_);
  if (kind_ == Kind::kFlipGradients)
    return absl::StrCat("flips bit ", bit_, " of a gradient in each block from step ", first_step_, " on");
  return absl::StrCat("takes ", factor_, " times as long for each block from step ", first_step_, " on");
}

absl::StatusOr<std::optional<Rehearsal>> Rehearsal::OfThisRank(const Job& job) {
  Communicator& group = *job.group;
  const std::string text = Lookup(CurrentEnvironment(), kRehearsalVariable);
  if (!AnyRank(group, !text.empty())) return std::nullopt;
  const absl::StatusOr<Rehearsal> parsed = text.empty() ? Rehearsal() : Parse(text);
  RETURN_IF_ERROR(AllReduceStatus(group, At(kRehearsalVariable, parsed.status())));
  const RankPlace place = PlaceOfRank(group.rank());
  const bool is_named = !text.empty() && parsed->Names(place);
  const int64_t named = std::ranges::count(group.AllGather(is_named ? "named" : ""), "named");
  LOG_IF(WARNING, named == 0 && group.rank() == 0)
      << kRehearsalVariable << " names no device that this job uses, so no fault is rehearsed.";
  LOG_IF(WARNING, named == group.size() && group.rank() == 0)
      << kRehearsalVariable
      << " names every rank, so none differs from the others. The checks may pass, and the run may save what the fault "
         "has spoilt.";
  if (!is_named) return std::nullopt;
  LOG(WARNING) << kRehearsalVariable << " is set, so " << place.Describe() << " " << parsed->Describe() << ".";
  return *parsed;
}

void Rehearsal::BeginStep(int64_t step, const Pieces& weights) {
  step_ = step;
  if (kind_ != Kind::kFlipWeights || step != first_step_) return;
  LOG_IF(WARNING, weights.empty()) << "this rank's shards of so small a model are empty, so no bit is flipped.";
  if (!weights.empty()) FlipBit(weights[0].values, bit_);
}

void Rehearsal::Compute(at::Device device, const std::function<void()>& pass) {
  if (kind_ != Kind::kSlow || step_ < first_step_) return pass();
  WaitFor(device);
  const Stopwatch computing;
  pass();
  WaitFor(device);
  owed_sleep_s_ += (factor_ - 1) * computing.Seconds();
  // A short sleep overshoots, so the next one makes up for it.
  const Stopwatch sleeping;
  std::this_thread::sleep_for(std::chrono::duration<double>(owed_sleep_s_));
  owed_sleep_s_ -= sleeping.Seconds();
}

void Rehearsal::Spoil(Tensors& gradients) const {
  if (kind_ != Kind::kFlipGradients || step_ < first_step_) return;
  const auto first = std::ranges::find_if(gradients, &at::Tensor::defined);
  if (first == gradients.end()) return;
  *first = first->clone();  // Autograd may have returned a view of another gradient.
  FlipBit(*first, bit_);
}

}  // namespace dalle2
