#include "dalle2/training/health.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "c10/core/CachingDeviceAllocator.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/training/device_kind.h"
#include "dalle2/training/odd_ranks.h"

namespace dalle2 {
namespace {

constexpr double kMostShareOfTime = 0.01;
// Until then, the job's first check weighs too much for a warning.
constexpr double kSettlingSeconds = 300;

ModelState::Guarded ChooseGuarded(const Config& config, const Mesh& mesh) {
  const HealthConfig::Memory wanted = config.health().memory();
  if (wanted == HealthConfig::none) return {};
  if (wanted != HealthConfig::auto_) return {.copies = true, .masters = true, .optimizer = wanted == HealthConfig::all};
  if (mesh.pipeline.size() * mesh.data.size() == 1) return {};
  // The host is slow to read offloaded state. Each update overwrites the copies, so no replica shows their flips.
  const bool is_offloaded = config.parallel().offload() != ParallelConfig::none;
  const int replicas = mesh.replicas.size();
  return {.copies = true, .masters = replicas < 3 && !is_offloaded, .optimizer = replicas < 2 && !is_offloaded};
}

// Rank 0's host tensors, on all ranks.
TensorMap BroadcastTensors(Communicator& group, const TensorMap& own) {
  std::string lines;
  for (const auto& [name, tensor] : own) {
    absl::StrAppend(&lines, name, " ", static_cast<int>(tensor.scalar_type()), " ", absl::StrJoin(tensor.sizes(), " "),
                    "\n");
  }
  lines = Broadcast(group, lines);
  TensorMap shared;
  for (const std::string_view line : absl::StrSplit(lines, '\n', absl::SkipEmpty())) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    std::vector<int64_t> shape;
    for (size_t i = 2; i < words.size(); ++i) shape.push_back(std::stoll(words[i]));
    const at::Tensor tensor = at::zeros(shape, static_cast<at::ScalarType>(std::stoi(words[1])));
    if (group.rank() == 0) tensor.copy_(own.at(words[0]));
    if (tensor.numel() > 0) group.AllReduce(tensor.view({-1}).view(at::kByte))();
    shared[words[0]] = tensor;
  }
  return shared;
}

std::vector<int> RanksWith(const std::vector<uint64_t>& values) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (values[rank] != 0) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> InBoth(const std::vector<int>& first, const std::vector<int>& second) {
  std::vector<int> both;
  std::ranges::set_intersection(first, second, std::back_inserter(both));
  return both;
}

// Whether `ranks` are most of some group of several ranks.
bool AreMostOfAGroup(const std::vector<int>& ranks, const std::vector<uint64_t>& groups) {
  std::map<uint64_t, int> counts;
  for (const int rank : ranks) ++counts[groups[rank]];
  return std::ranges::any_of(counts, [&](const auto& entry) {
    return entry.second > 1 && 2 * entry.second > std::ranges::count(groups, entry.first);
  });
}

// If cuDNN gets no memory for a workspace, LibTorch goes on with another algorithm, which rounds differently.
bool HasLackedMemory(at::Device device) {
  return device.is_cuda() && c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).num_ooms > 0;
}

std::string DescribeRanks(const std::vector<int>& ranks) {
  constexpr size_t kMostNames = 8;
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(ranks.size(), kMostNames); ++i) names.push_back(PlaceOfRank(ranks[i]).Describe());
  if (ranks.size() > kMostNames) names.push_back(absl::StrCat(ranks.size() - kMostNames, " more"));
  return absl::StrJoin(names, " and ");
}

}  // namespace

HealthChecks::HealthChecks(const Config& config, const Job& job, Stepper& stepper, Saves saves)
    : config_(config), job_(job), group_(*job.group), stepper_(stepper), saves_(std::move(saves)) {
  if (!config.health().enabled()) return;
  const ModelState::Guarded guarded = ChooseGuarded(config, stepper.mesh());
  stepper.state().Guard(guarded);
  is_on_ = group_.size() > 1 || guarded.masters;
  if (group_.size() > 1) GroupRanks();
}

void HealthChecks::GroupRanks() {
  const Mesh& mesh = stepper_.mesh();
  const auto of_all = [](Communicator& ranks, uint64_t own) {
    return Hash(0, absl::StrJoin(ranks.AllGather(absl::StrCat(own)), " "));
  };
  const uint64_t kind = Hash(0, DeviceKind(job_));
  // A rank's weights depend on all ranks that update its copy of the model, and its gradients on its pipeline too.
  const uint64_t copy = of_all(mesh.pipeline, of_all(mesh.shards, kind));
  const uint64_t stage = Hash(copy, mesh.pipeline.rank());
  state_groups_ = Gather(Hash(stage, mesh.shards.rank()));
  gradient_groups_ = Gather(Hash(stage, of_all(mesh.pipeline, kind)));

  if (std::ssize(RanksWithoutPeer(state_groups_)) == group_.size()) state_groups_.clear();
  const std::vector<int> alone = RanksWithoutPeer(gradient_groups_);
  const bool is_deterministic = config_.train().deterministic();
  if (std::ssize(alone) == group_.size() || !is_deterministic) gradient_groups_.clear();
  LOG_IF(INFO, !is_deterministic) << "train.deterministic is false, so the ranks do not compare their gradients.";
  LOG_IF(INFO, is_deterministic && !alone.empty())
      << "The gradients of " << DescribeRanks(alone)
      << " are not checked, since no other rank has the same hardware, threads and pipeline stage.";
}

std::vector<uint64_t> HealthChecks::Gather(uint64_t own) const {
  std::vector<uint64_t> all;
  for (const std::string& text : group_.AllGather(absl::StrCat(own))) all.push_back(std::stoull(text));
  return all;
}

bool HealthChecks::IsDue(int64_t step) const {
  const int64_t cadence = config_.health().every_steps();
  return checked_step_ && checked_step_ != step && cadence > 0 && step % cadence == 0;
}

void HealthChecks::FixMicroBatch(const TensorMap& batch) {
  if (gradient_groups_.empty()) return;
  const SampleRange& first = stepper_.share().micro_batches[0];
  micro_batch_ = BroadcastTensors(group_, SliceBatch(batch, first.first_row, first.first_row + first.samples));
}

absl::Status HealthChecks::Check(int64_t step) {
  if (!is_on_ || checked_step_ == step) return absl::OkStatus();
  // The step's own work is not the check's.
  at::zeros({}, job_.device).item();
  const Stopwatch checking;
  std::optional<Finding> finding = CheckMemory(step);
  if (!finding) finding = CompareReplicas();
  if (!finding) finding = CompareGradients(step);
  if (finding) return Report(*finding, step);

  checked_step_ = step;
  ++checks_;
  seconds_ += checking.Seconds();
  if (has_warned_of_cost_ || since_start_.Seconds() < kSettlingSeconds || ShareOfTime() <= kMostShareOfTime)
    return absl::OkStatus();
  has_warned_of_cost_ = true;
  LOG_IF(WARNING, group_.rank() == 0) << absl::StrFormat(
      "the checks for a wrong device take about %.1f%% of the time. For less, save less often, raise "
      "health.every_steps, or set health.memory=none.",
      100 * ShareOfTime());
  return absl::OkStatus();
}

std::optional<HealthChecks::Finding> HealthChecks::CheckMemory(int64_t step) {
  const Stopwatch reading;
  const std::optional<int64_t> change = stepper_.state().FindChangeInMemory(step + 1);
  // Each step has read the same memory twice. On a GPU, only a check can time that without an extra wait.
  guard_estimate_s_ += 2 * reading.Seconds() * static_cast<double>(step - checked_step_.value_or(step));
  const std::vector<uint64_t> steps = Gather(job_.on_null_gpu ? 0 : change.value_or(0));
  const std::vector<int> ranks = RanksWith(steps);
  if (ranks.empty()) return std::nullopt;
  // If most ranks are struck at once, the cause is not one of their devices.
  return Finding{
      ranks, 2 * std::ssize(ranks) <= group_.size(),
      absl::StrCat("weights or optimizer state changed in memory before the update of step ", steps[ranks[0]])};
}

std::optional<HealthChecks::Finding> HealthChecks::CompareReplicas() const {
  if (state_groups_.empty()) return std::nullopt;
  const OddRanks odd = FindOddRanks(state_groups_, Gather(stepper_.ChecksumOfState()));
  if (odd.empty() || job_.on_null_gpu) return std::nullopt;
  if (odd.outvoted.empty()) return Finding{odd.tied, false, "the replicas' weights or optimizer states differ"};
  return Finding{odd.outvoted, true, "its weights or optimizer state differ from those of most replicas"};
}

std::optional<HealthChecks::Finding> HealthChecks::CompareGradients(int64_t step) {
  if (gradient_groups_.empty() || micro_batch_.empty()) return std::nullopt;
  const uint64_t answer = stepper_.ChecksumOfGradients(micro_batch_);
  const OddRanks odd = FindOddRanks(gradient_groups_, Gather(answer));
  if (odd.empty() || job_.on_null_gpu) {
    answers_[step] = answer;
    return std::nullopt;
  }

  if (AnyRank(group_, HasLackedMemory(job_.device))) {
    StopComparingGradients("a GPU has been short of memory, so cuDNN may use other algorithms there.");
    return std::nullopt;
  }
  const std::vector<int> unsteady = RanksWith(Gather(stepper_.ChecksumOfGradients(micro_batch_) != answer));
  if (AreMostOfAGroup(unsteady, gradient_groups_)) {
    StopComparingGradients("most ranks do not repeat their own gradients, so some kernel is not deterministic.");
    return std::nullopt;
  }
  if (!odd.outvoted.empty())
    return Finding{odd.outvoted, true, "its gradients of a fixed micro-batch differ from those of most ranks"};
  if (const std::vector<int> ranks = InBoth(odd.tied, unsteady); !ranks.empty())
    return Finding{ranks, true, "it gives other gradients each time for a fixed micro-batch"};
  if (std::optional<Finding> finding = AskEarlierAnswer(odd.tied)) return finding;
  return Finding{odd.tied, false, "their gradients of a fixed micro-batch differ"};
}

void HealthChecks::StopComparingGradients(std::string_view reason) {
  LOG_IF(WARNING, group_.rank() == 0) << reason << " The ranks no longer compare their gradients.";
  gradient_groups_.clear();
}

// All ranks agreed on the gradients for the newest checkpoint's weights. A healthy rank still gives that answer.
std::optional<HealthChecks::Finding> HealthChecks::AskEarlierAnswer(const std::vector<int>& tied) {
  if (answers_.empty()) return std::nullopt;
  const absl::StatusOr<int64_t> step = saves_.go_back();
  if (AnyRank(group_, !step.ok() || !answers_.contains(*step))) return std::nullopt;
  const bool has_changed = stepper_.ChecksumOfGradients(micro_batch_) != answers_.at(*step);
  const std::vector<int> ranks = InBoth(tied, RanksWith(Gather(has_changed)));
  if (ranks.empty() || ranks == tied) return std::nullopt;
  return Finding{
      ranks, true,
      absl::StrCat("its gradients of a fixed micro-batch are no longer those that all ranks had at step ", *step)};
}

absl::Status HealthChecks::Report(const Finding& finding, int64_t step) const {
  const std::string names = DescribeRanks(finding.ranks);
  std::string message = absl::StrCat("the device of ", names, " is wrong: ", finding.evidence, ".");
  if (!finding.is_certain && finding.ranks.size() > 1)
    message = absl::StrCat("a device is wrong, and the suspects are ", names, ": ", finding.evidence, ".");
  absl::StrAppend(&message, " Step ", step, " is not saved, and every checkpoint has passed the checks.");
  // A supervisor ends the job soon after the record appears.
  saves_.commit();
  // Leaving out all suspects could leave no device.
  if (group_.rank() == 0)
    RecordFault(FaultKind::kWrongDevice, message, finding.is_certain ? finding.ranks : std::vector<int>());
  return AllReduceStatus(group_, Failure(message));
}

double HealthChecks::ShareOfTime() const {
  const double guard_s = job_.device.is_cpu() ? stepper_.state().GuardsHostSeconds() : guard_estimate_s_;
  return (seconds_ + guard_s) / since_start_.Seconds();
}

void HealthChecks::LogCost() const {
  LOG_IF(INFO, checks_ > 0) << absl::StrFormat("The devices passed %d checks, which took about %.2f%% of the time.",
                                               checks_, 100 * ShareOfTime());
}

}  // namespace dalle2
