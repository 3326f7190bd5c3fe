#include "dalle2/distributed/parallel/parameter_store.h"

#include "dalle2/base/timeline.h"

namespace dalle2 {
namespace {

// The views that autograd has saved stay valid, and find the new memory.
void SetMemory(const at::Tensor& tensor, size_t bytes) {
  const at::Storage& storage = tensor.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

ParameterStore::ParameterStore(std::vector<BucketPlan> plans, const Mesh& mesh, const GradientSum::Options& options,
                               at::Device device, StateMemory& memory, at::ScalarType precision)
    : mesh_(mesh), options_(options), device_(device), memory_(memory) {
  for (BucketPlan& given : plans) {
    Bucket& bucket = AddBucket(std::move(given), precision);
    const BucketPlan& plan = bucket.plan;
    if (units_.empty() || units_.back().blocks.begin != plan.blocks.begin)
      units_.push_back({plan.blocks, plan.in_backward, {}});
    units_.back().buckets.push_back(&bucket);
    if (!plan.frozen) masters_.push_back(bucket.master);
  }
}

ParameterStore::Bucket& ParameterStore::AddBucket(BucketPlan plan, at::ScalarType precision) {
  const int64_t length = plan.length;
  const bool frozen = plan.frozen;
  const bool casts = CastWeights::Suits(plan, device_, precision);
  Bucket& bucket = (frozen ? frozen_ : trained_).emplace_back(Bucket{.plan = std::move(plan)});
  if (!frozen) bucket.gradients.emplace(length, mesh_, options_, device_);
  if (!casts || publishes_in_place()) bucket.weights = at::zeros({length}, device_);
  if (casts) bucket.cast.emplace(bucket.plan, bucket.weights, device_, precision);
  for (size_t i = 0; i < bucket.plan.places.size(); ++i) {
    const BucketPlan::Place& place = bucket.plan.places[i];
    Parameter& parameter = *place.named.parameter;
    const at::Tensor value = casts ? bucket.cast->values()[i]
                                   : bucket.weights.narrow(0, place.offset, parameter.size()).view(parameter.shape);
    // With a version of its own, so that autograd does not mind the buffer being gathered again.
    parameter.value = value.variable_data().requires_grad_(!frozen);
  }
  const bool separate = memory_.offloaded() || options_.zero_stage == 3 || !bucket.weights.defined();
  bucket.master = separate ? memory_.ZerosForWeights(length / mesh_.shards.size()) : OwnPart(bucket);
  bucket.source = bucket.master;
  Drop(bucket);
  return bucket;
}

bool ParameterStore::publishes_in_place() const {
  return mesh_.shards.size() == 1 && options_.zero_stage < 3 && !memory_.offloaded();
}

at::Tensor ParameterStore::OwnPart(const Bucket& bucket) const {
  return bucket.weights.view({mesh_.shards.size(), -1})[mesh_.shards.rank()];
}

size_t ParameterStore::UnitOf(size_t block) const {
  return std::ranges::upper_bound(units_, block, {}, [](const Unit& unit) { return unit.blocks.end; }) - units_.begin();
}

// The next unit whose weights the pass reads, or null.
const ParameterStore::Unit* ParameterStore::NextUnit(size_t index, Direction direction) const {
  if (direction == Direction::kForward) return index + 1 < units_.size() ? &units_[index + 1] : nullptr;
  while (index-- > 0) {
    if (units_[index].in_backward) return &units_[index];
  }
  return nullptr;
}

Tensors ParameterStore::gradients() const {
  Tensors shards;
  for (const Bucket& bucket : trained_) shards.push_back(bucket.gradients->shard());
  return shards;
}

std::vector<ParameterStore::Range> ParameterStore::RangesOf(
    size_t bucket, bool by_parameter, const std::function<int(const std::string&)>& group_of) const {
  CHECK(!by_parameter || publishes_in_place());
  const BucketPlan& plan = trained_[bucket].plan;
  const std::optional<CastWeights>& cast = trained_[bucket].cast;
  std::vector<Range> parameters;
  parameters.reserve(plan.places.size());
  for (size_t i = 0; i < plan.places.size(); ++i) {
    const auto& [named, block, offset] = plan.places[i];
    const bool is_cast = cast && named.parameter->only_in_products;
    parameters.push_back({offset, offset + named.parameter->size(), offset < plan.decaying, group_of(named.name),
                          is_cast ? cast->values()[i] : at::Tensor()});
  }
  if (by_parameter) return parameters;

  // Each run takes in the padding after it. Its ends are then aligned, so vectorized code rounds all elements alike.
  std::ranges::stable_sort(parameters, {}, &Range::begin);
  const int64_t own = masters_[bucket].numel();
  std::vector<Range> runs;
  for (const Range& next : parameters) {
    if (!runs.empty() && runs.back().decays == next.decays && runs.back().group == next.group) continue;
    const int64_t begin = std::clamp<int64_t>(next.begin - mesh_.shards.rank() * own, 0, own);
    if (!runs.empty()) runs.back().end = begin;
    runs.push_back({begin, own, next.decays, next.group, {}});
  }
  return runs;
}

void ParameterStore::AppendPieces(const Bucket& bucket, const at::Tensor& shard, const std::string& prefix,
                                  Pieces& pieces) const {
  const int64_t first = mesh_.shards.rank() * shard.numel();
  for (const auto& [named, block, offset] : bucket.plan.places) {
    const int64_t begin = std::max(offset, first);
    const int64_t end = std::min(offset + named.parameter->size(), first + shard.numel());
    if (begin < end)
      pieces.push_back(
          {prefix + named.name, named.parameter->shape, begin - offset, shard.slice(0, begin - first, end - first)});
  }
}

Pieces ParameterStore::PiecesOf(const Tensors& shards, const std::string& prefix) const {
  Pieces pieces;
  for (size_t i = 0; i < trained_.size(); ++i) AppendPieces(trained_[i], shards[i], prefix, pieces);
  return pieces;
}

Pieces ParameterStore::WeightPieces(const std::string& prefix) const {
  Pieces pieces = PiecesOf(masters_, prefix);
  for (const Bucket& bucket : frozen_) AppendPieces(bucket, bucket.master, prefix, pieces);
  return pieces;
}

Tensors ParameterStore::FrozenShards() const {
  Tensors shards;
  for (const Bucket& bucket : frozen_) shards.push_back(bucket.master);
  return shards;
}

Tensors ParameterStore::PublishedCopies() const {
  if (options_.zero_stage == 3) return {};
  Tensors copies;
  for (const Unit& unit : units_) {
    for (const Bucket* bucket : unit.buckets) {
      if (bucket->cast) std::ranges::copy(bucket->cast->buffers(), std::back_inserter(copies));
      if (bucket->weights.defined() && !publishes_in_place()) copies.push_back(bucket->weights);
    }
  }
  std::erase_if(copies, [](const at::Tensor& copy) { return copy.numel() == 0; });
  return copies;
}

void ParameterStore::Initialize(uint64_t seed) {
  std::map<std::string, NamedParameter> by_name;
  for (const Unit& unit : units_) {
    for (const Bucket* bucket : unit.buckets) {
      for (const BucketPlan::Place& place : bucket->plan.places) by_name[place.named.name] = place.named;
    }
  }
  for (const Piece& piece : WeightPieces(""))
    piece.values.copy_(
        InitialValue(by_name.at(piece.name), seed).flatten().narrow(0, piece.begin, piece.values.numel()));
}

void ParameterStore::Bucket::WaitForWeights() {
  if (!all_gather) return;
  all_gather();
  all_gather = nullptr;
}

void ParameterStore::Bucket::SetPresent(bool wanted) {
  if (std::exchange(present, wanted) == wanted) return;
  for (const at::Tensor& buffer : cast ? cast->buffers() : Tensors{weights})
    SetMemory(buffer, wanted ? buffer.nbytes() : 0);
}

// Starts to gather a bucket's weights. The first block that needs them waits.
void ParameterStore::Fetch(Bucket& bucket) {
  bucket.WaitForWeights();
  bucket.SetPresent(true);
  if (bucket.cast) {
    const at::Tensor shard = memory_.offloaded() ? at::empty(bucket.source.sizes(), device_) : bucket.source;
    if (memory_.offloaded()) memory_.Upload(bucket.source, shard);
    memory_.Evict(bucket.source);
    bucket.all_gather = bucket.cast->Fill(shard, mesh_.shards);
    return;
  }
  const at::Tensor own = OwnPart(bucket);
  if (!bucket.source.is_alias_of(own)) memory_.Upload(bucket.source, own);
  memory_.Evict(bucket.source);
  if (mesh_.shards.size() > 1) bucket.all_gather = mesh_.shards.GatherParts(bucket.weights, own);
}

void ParameterStore::FetchIfAbsent(const Unit& unit) {
  for (Bucket* bucket : unit.buckets) {
    if (!bucket->present) Fetch(*bucket);
  }
}

void ParameterStore::Drop(Bucket& bucket) const {
  if (options_.zero_stage < 3 || !bucket.present) return;
  bucket.WaitForWeights();
  bucket.SetPresent(false);
}

// After the bucket's source has changed. Under ZeRO-3, the weights are gathered only when a block needs them.
void ParameterStore::Refresh(Bucket& bucket) {
  Drop(bucket);
  if (options_.zero_stage < 3) Fetch(bucket);
}

void ParameterStore::Publish() {
  for (Bucket& bucket : frozen_) {
    Refresh(bucket);
    bucket.WaitForWeights();
    memory_.Evict(bucket.master);
  }
  PublishUpdate();
}

void ParameterStore::PublishTrained(const Tensors& shards) {
  for (size_t i = 0; i < trained_.size(); ++i) {
    trained_[i].source = shards[i];
    Refresh(trained_[i]);
  }
  for (Bucket& bucket : trained_) bucket.WaitForWeights();
}

void ParameterStore::With(const Tensors& shards, const std::function<void()>& work) {
  // Where the masters are the weights' own memory, the two trade places. That takes no more memory than a bucket.
  const auto use = [&](Tensors wanted) {
    for (size_t i = 0; i < shards.size(); ++i) {
      if (!trained_[i].weights.defined() || !masters_[i].is_alias_of(trained_[i].weights)) continue;
      const at::Tensor kept = shards[i].clone();
      shards[i].copy_(masters_[i]);
      masters_[i].copy_(kept);
      wanted[i] = masters_[i];
    }
    PublishTrained(wanted);
  };
  use(shards);
  work();
  use(masters_);
}

void ParameterStore::Acquire(size_t block, Direction direction) {
  const size_t index = UnitOf(block);
  const Unit& unit = units_[index];
  if (direction == Direction::kBackward && !unit.in_backward) return;
  FetchIfAbsent(unit);
  if (const Unit* next = NextUnit(index, direction)) FetchIfAbsent(*next);
  for (Bucket* bucket : unit.buckets) {
    if (!bucket->all_gather) continue;
    const TimeSpan span("communication", "weights");
    bucket->WaitForWeights();
  }
}

void ParameterStore::Release(size_t block, Direction direction) {
  const size_t index = UnitOf(block);
  const Unit& unit = units_[index];
  // The pass in the other direction starts with the unit at this end.
  const bool is_done = direction == Direction::kForward ? block + 1 == unit.blocks.end && index + 1 < units_.size()
                                                        : block == unit.blocks.begin && index > 0;
  if (!is_done) return;
  for (Bucket* bucket : unit.buckets) Drop(*bucket);
}

void ParameterStore::AddGradients(size_t block, const Tensors& gradients, MicroBatch micro_batch) {
  Bucket& bucket = *units_[UnitOf(block)].buckets.front();
  if (bucket.plan.frozen) return;
  std::vector<GradientSum::Term> terms;
  for (auto gradient = gradients.begin(); const BucketPlan::Place& place : bucket.plan.places) {
    if (place.block == block) terms.push_back({place.offset, place.named.parameter->shape, *gradient++});
  }
  // Each sum that is under way holds buffers of its own, unless it is a plain all-reduce. So the last one is finished
  // first. A bucket of one large block then takes all of its buffers after those are freed.
  const bool completes_bucket = block == bucket.plan.blocks.begin;
  const bool in_place = options_.zero_stage == 0 && !options_.bitwise() && !options_.in_16_bits;
  if (completes_bucket && !in_place && !sums_.empty()) WaitForOldestReduce();
  bucket.gradients->Add(terms, micro_batch);
  if (!completes_bucket) return;
  GradientSum::PendingReduce pending = bucket.gradients->Send(micro_batch);
  if (pending.wait) sums_.push_back(std::move(pending));
}

void ParameterStore::WaitForOldestReduce() {
  const TimeSpan span("communication", "gradients");
  const GradientSum::PendingReduce next = sums_.front().wait();
  sums_.pop_front();
  if (next.wait) later_sums_.push_back(next);
}

void ParameterStore::WaitForGradients() {
  while (!sums_.empty() || !later_sums_.empty()) {
    if (sums_.empty()) std::swap(sums_, later_sums_);
    WaitForOldestReduce();
  }
}

// In two levels: one fp32 running sum over millions of squares loses three digits. The ranks add only zeros to one
// another's rows, which is exact.
at::Tensor ParameterStore::GradientNorm() const {
  Tensors parts;
  for (const Bucket& bucket : trained_) {
    const at::Tensor own = at::linalg_vector_norm(bucket.gradients->shard().view({-1, kRowLength}), 2, 1);
    const int64_t before = mesh_.shards.rank() * own.numel();
    const int64_t after = bucket.plan.length / kRowLength - before - own.numel();
    const at::Tensor all = mesh_.shards.size() == 1 ? own : at::constant_pad_nd(own, {before, after});
    parts.push_back(all.narrow(0, 0, bucket.plan.used / kRowLength));
  }
  const at::Tensor rows = parts.empty() ? at::zeros({1}, device_) : at::cat(parts);
  mesh_.shards.AllReduce(rows)();
  const at::Tensor squares = rows.to(at::kDouble).square().sum().view({1});
  mesh_.pipeline.AllReduce(squares)();
  return squares[0].sqrt().to(at::kFloat);
}

}  // namespace dalle2
