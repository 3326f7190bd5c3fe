#include "dalle2/training/model_state.h"

#include <ranges>

#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/optim/ema.h"
#include "dalle2/optim/groups.h"

namespace dalle2 {
namespace {

// A thread's share of a chunk's weights, gradients and moments is then 1 MiB, which stays in a core's own cache.
constexpr int64_t kChunkElementsPerThread = 65536;

GradientSum::Options SumOptions(const Config& config, const Mesh& mesh) {
  const MeshShape shape = {mesh.pipeline.size(), mesh.data.size(), mesh.shards.size()};
  return {.zero_stage = config.parallel().zero_stage(),
          .in_16_bits = config.parallel().reduce_in_16_bits(),
          .rounds = ShareOfBatch(config, shape, mesh.data.rank()).rounds};
}

}  // namespace

int64_t ModelState::Elements(const Config& config, const std::vector<BucketPlan>& plans, int shards) {
  const int trained_copies = config.ema().enabled() ? 4 : 3;
  int64_t elements = 0;
  for (const BucketPlan& plan : plans) elements += plan.length / shards * (plan.frozen ? 1 : trained_copies);
  return elements;
}

ModelState::ModelState(const Config& config, std::vector<BucketPlan> plans, const Mesh& mesh, at::Device device,
                       at::ScalarType precision, StateMemory memory)
    : config_(config),
      memory_(std::move(memory)),
      store_(std::move(plans), mesh, SumOptions(config, mesh), device, memory_, precision),
      optimizer_(config.optimizer(), device) {
  for (const at::Tensor& master : store_.masters()) {
    first_moments_.push_back(memory_.Zeros(master.numel()));
    second_moments_.push_back(memory_.Zeros(master.numel()));
    if (config.ema().enabled()) averages_.push_back(memory_.ZerosForWeights(master.numel()));
  }
  const bool fuses = !memory_.offloaded() && gpu::Uses(gpu::kAdamW, device);
  const auto group_of = [&](const std::string& name) { return GroupOf(config.optimizer(), name); };
  for (size_t i = 0; i < store_.masters().size(); ++i)
    ranges_.push_back(store_.RangesOf(i, /*by_parameter=*/fuses && store_.publishes_in_place(), group_of));
  if (!fuses) return;
  for (int group = 0; group < GroupCount(config.optimizer()); ++group) fused_.emplace_back(FusedSpans(group));
}

std::vector<gpu::FusedAdamW::Span> ModelState::FusedSpans(int group) const {
  const Tensors gradients = store_.gradients();
  std::vector<gpu::FusedAdamW::Span> spans;
  for (size_t i = 0; i < gradients.size(); ++i) {
    for (const ParameterStore::Range& range : ranges_[i]) {
      if (range.group != group) continue;
      const auto part = [&](const at::Tensor& shard) { return shard.slice(0, range.begin, range.end); };
      spans.push_back({part(store_.masters()[i]), part(gradients[i]), part(first_moments_[i]), part(second_moments_[i]),
                       has_ema() ? part(averages_[i]) : at::Tensor(), range.copy, range.decays});
    }
  }
  return spans;
}

Tensors ModelState::BuffersOf(size_t bucket) const {
  return {store_.masters()[bucket], first_moments_[bucket], second_moments_[bucket],
          has_ema() ? averages_[bucket] : at::Tensor()};
}

void ModelState::InitEma() {
  for (size_t i = 0; i < averages_.size(); ++i) {
    averages_[i].copy_(store_.masters()[i]);
    for (const at::Tensor& buffer : BuffersOf(i)) memory_.Evict(buffer);
  }
}

void ModelState::PublishWeights() {
  store_.Publish();
  for (size_t i = 0; i < first_moments_.size(); ++i) {
    for (const at::Tensor& buffer : BuffersOf(i)) memory_.Evict(buffer);
  }
}

std::vector<AdamW::Slice> ModelState::SlicesOf(size_t bucket, const at::Tensor& gradients, int64_t begin,
                                               int64_t end) const {
  std::vector<AdamW::Slice> slices;
  for (const ParameterStore::Range& range : ranges_[bucket]) {
    if (range.end <= begin || end <= range.begin) continue;
    const auto part = [&](const at::Tensor& shard) {
      return shard.slice(0, std::max(begin, range.begin), std::min(end, range.end));
    };
    slices.push_back({part(store_.masters()[bucket]), part(gradients), part(first_moments_[bucket]),
                      part(second_moments_[bucket]), range.decays, range.group});
  }
  return slices;
}

AdamW::Decision ModelState::Update(int64_t step, double lr, const at::Tensor& loss, const at::Tensor& loss_scale) {
  shards_guard_.Compare(step);
  copies_guard_.Compare(step);
  const bool moves_ema = EmaMovesAt(config_.ema(), step);
  if (moves_ema) averages_guard_.Compare(step);
  AdamW::Decision decision = optimizer_.Decide(store_.GradientNorm(), loss, loss_scale);
  if (!fused_.empty()) {
    UpdateFused(step, lr, decision);
  } else if (memory_.offloaded() || !chunks_.empty()) {
    UpdateOnHost(step, lr, decision.OnHost());
  } else {
    UpdateOnDevice(step, lr, decision);
  }
  if (fused_.empty() || !store_.publishes_in_place()) store_.PublishUpdate();
  shards_guard_.Seal();
  copies_guard_.Seal();
  if (moves_ema) averages_guard_.Seal();
  next_step_ = step + 1;
  return decision;
}

void ModelState::UpdateFused(int64_t step, double lr, const AdamW::Decision& decision) {
  const OptimizerConfig& optimizer = config_.optimizer();
  for (int group = 0; group < GroupCount(optimizer); ++group) {
    const GroupSettings settings = SettingsOf(optimizer, group);
    fused_[group].Run({.lr = lr * settings.lr_scale,
                       .beta1 = optimizer.beta1(),
                       .beta2 = optimizer.beta2(),
                       .weight_decay = settings.weight_decay,
                       .epsilon = optimizer.eps(),
                       .ema_decay = EmaMovesAt(config_.ema(), step) ? EmaDecay(config_.ema(), step) : 1,
                       .skipped = decision.skipped,
                       .divisor = decision.divisor,
                       .updates = decision.updates});
  }
}

// All buckets at once, so that AdamW is a few launches.
void ModelState::UpdateOnDevice(int64_t step, double lr, const AdamW::Decision& decision) {
  const Tensors gradients = store_.gradients();
  std::vector<AdamW::Slice> slices;
  for (size_t i = 0; i < gradients.size(); ++i)
    std::ranges::move(SlicesOf(i, gradients[i], 0, gradients[i].numel()), std::back_inserter(slices));
  optimizer_.Update(slices, lr, decision);
  if (!EmaMovesAt(config_.ema(), step)) return;
  for (size_t i = 0; i < averages_.size(); ++i)
    UpdateEma(config_.ema(), step, decision.skipped, store_.masters()[i], averages_[i]);
}

// A bucket at a time, so that the state streams through memory. The next bucket's gradients and state are on their way
// while this one is updated.
void ModelState::UpdateOnHost(int64_t step, double lr, const AdamW::Decision& decision) {
  const Tensors gradients = store_.gradients();
  if (gradients.empty()) return;
  const bool averages = EmaMovesAt(config_.ema(), step);
  Download download(gradients[0]);
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor arrived = download.Wait();
    if (i + 1 < gradients.size()) {
      download = Download(gradients[i + 1]);
      Tensors next = BuffersOf(i + 1);
      if (!averages) next.pop_back();
      for (const at::Tensor& buffer : next) memory_.Prefetch(buffer);
    }
    UpdateBucketOnHost(i, arrived, step, lr, decision);
    if (averages) UpdateEma(config_.ema(), step, decision.skipped, store_.masters()[i], averages_[i]);
    for (const at::Tensor& buffer : BuffersOf(i)) memory_.Evict(buffer);
  }
}

// Guarded state is read from memory once: AdamW and the second checksum find each chunk in the cache.
void ModelState::UpdateBucketOnHost(size_t bucket, const at::Tensor& gradients, int64_t step, double lr,
                                    const AdamW::Decision& decision) {
  if (chunks_.empty()) return optimizer_.Update(SlicesOf(bucket, gradients, 0, gradients.numel()), lr, decision);
  for (Chunk& chunk : chunks_[bucket]) {
    chunk.guard.Compare(step);
    optimizer_.Update(SlicesOf(bucket, gradients, chunk.begin, chunk.end), lr, decision);
    chunk.guard.Seal();
  }
}

void ModelState::WithEmaWeights(const std::function<void()>& work) {
  if (!has_ema()) return work();
  // The shards come back as they were, and the copies are made anew.
  copies_guard_.Compare(next_step_);
  store_.With(averages_, work);
  copies_guard_.Seal();
}

Tensors ModelState::Shards(bool masters, bool moments) const {
  Tensors shards;
  if (masters) {
    shards = store_.masters();
    std::ranges::copy(store_.FrozenShards(), std::back_inserter(shards));
  }
  if (!moments) return shards;
  for (const Tensors* more : {&first_moments_, &second_moments_})
    shards.insert(shards.end(), more->begin(), more->end());
  return shards;
}

std::vector<ModelState::Chunk> ModelState::GuardedChunksOf(size_t bucket, const Guarded& guarded) const {
  const at::Tensor& master = store_.masters()[bucket];
  const int64_t length = kChunkElementsPerThread * at::get_num_threads();
  std::vector<Chunk> chunks;
  for (int64_t begin = 0; begin < master.numel(); begin += length) {
    const int64_t end = std::min(begin + length, master.numel());
    Tensors buffers;
    if (guarded.masters) buffers.push_back(master.slice(0, begin, end));
    if (guarded.optimizer) {
      buffers.push_back(first_moments_[bucket].slice(0, begin, end));
      buffers.push_back(second_moments_[bucket].slice(0, begin, end));
    }
    chunks.push_back({begin, end, MemoryGuard(std::move(buffers))});
  }
  return chunks;
}

void ModelState::Guard(const Guarded& guarded) {
  const Tensors shards = Shards(guarded.masters, guarded.optimizer);
  chunks_.clear();
  // The fused kernel updates all buckets at once, even where a CPU emulates it.
  if (fused_.empty() && !shards.empty() && shards[0].is_cpu()) {
    for (size_t i = 0; i < store_.masters().size(); ++i) chunks_.push_back(GuardedChunksOf(i, guarded));
    shards_guard_ = MemoryGuard(guarded.masters ? store_.FrozenShards() : Tensors());
  } else {
    shards_guard_ = MemoryGuard(shards);
  }
  averages_guard_ = MemoryGuard(guarded.optimizer ? averages_ : Tensors());
  copies_guard_ = MemoryGuard(guarded.copies ? store_.PublishedCopies() : Tensors());
}

std::optional<int64_t> ModelState::FindChangeInMemory(int64_t next_step) {
  std::vector<MemoryGuard*> guards = {&shards_guard_, &averages_guard_, &copies_guard_};
  for (Chunk& chunk : std::views::join(chunks_)) guards.push_back(&chunk.guard);
  std::optional<int64_t> first;
  for (MemoryGuard* guard : guards) {
    guard->Compare(next_step);
    const std::optional<int64_t> change = guard->FirstChange();
    if (change && (!first || *change < *first)) first = change;
  }
  return first;
}

double ModelState::GuardsHostSeconds() const {
  double seconds = shards_guard_.host_seconds() + averages_guard_.host_seconds() + copies_guard_.host_seconds();
  for (const Chunk& chunk : std::views::join(chunks_)) seconds += chunk.guard.host_seconds();
  return seconds;
}

Tensors ModelState::Checksums() const {
  Tensors shards = Shards(/*masters=*/true, /*moments=*/true);
  shards.insert(shards.end(), averages_.begin(), averages_.end());
  Tensors checksums;
  for (const at::Tensor& shard : shards) {
    checksums.push_back(Checksum(shard));
    memory_.Evict(shard);
  }
  return checksums;
}

Pieces ModelState::pieces() const {
  Pieces all = store_.WeightPieces("weights/");
  for (const auto& [prefix, shards] :
       {std::pair{"adam_m/", &first_moments_}, {"adam_v/", &second_moments_}, {"ema/", &averages_}}) {
    if (!shards->empty()) std::ranges::move(store_.PiecesOf(*shards, prefix), std::back_inserter(all));
  }
  return all;
}

}  // namespace dalle2
