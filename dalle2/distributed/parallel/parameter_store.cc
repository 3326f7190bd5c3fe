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
  for (BucketPlan& plan : plans) {
    const int64_t length = plan.length;
    const bool casts = CastWeights::Suits(plan, device, precision);
    Bucket& bucket =
        buckets_.emplace_back(Bucket{.plan = std::move(plan), .gradients = GradientSum(length, mesh, options, device)});
    if (!casts || publishes_in_place()) bucket.weights = at::zeros({length}, device);
    if (casts) bucket.cast.emplace(bucket.plan, bucket.weights, device, precision);
    for (size_t i = 0; i < bucket.plan.places.size(); ++i) {
      const BucketPlan::Place& place = bucket.plan.places[i];
      Parameter& parameter = *place.named.parameter;
      const at::Tensor value = casts ? bucket.cast->values()[i]
                                     : bucket.weights.narrow(0, place.offset, parameter.size()).view(parameter.shape);
      // With a version of its own, so that autograd does not mind the buffer being gathered again.
      parameter.value = value.variable_data().requires_grad_();
    }
    const bool separate = memory.offloaded() || options.zero_stage == 3 || !bucket.weights.defined();
    masters_.push_back(separate ? memory.ZerosForWeights(length / mesh.shards.size()) : OwnPart(bucket));
    Drop(bucket);
  }
  source_ = masters_;
}

bool ParameterStore::publishes_in_place() const {
  return mesh_.shards.size() == 1 && options_.zero_stage < 3 && !memory_.offloaded();
}

at::Tensor ParameterStore::OwnPart(const Bucket& bucket) const {
  return bucket.weights.view({mesh_.shards.size(), -1})[mesh_.shards.rank()];
}

size_t ParameterStore::BucketOf(size_t block) const {
  return std::ranges::upper_bound(buckets_, block, {}, [](const Bucket& bucket) { return bucket.plan.blocks.end; }) -
         buckets_.begin();
}

Tensors ParameterStore::gradients() const {
  Tensors shards;
  for (const Bucket& bucket : buckets_) shards.push_back(bucket.gradients.shard());
  return shards;
}

std::vector<ParameterStore::Range> ParameterStore::RangesOf(size_t bucket, bool by_parameter) const {
  const BucketPlan& plan = buckets_[bucket].plan;
  const std::optional<CastWeights>& cast = buckets_[bucket].cast;
  if (!by_parameter) {
    const int64_t own = masters_[bucket].numel();
    const int64_t decaying = std::clamp<int64_t>(plan.decaying - mesh_.shards.rank() * own, 0, own);
    return {{0, decaying, true, {}}, {decaying, own, false, {}}};
  }
  CHECK(publishes_in_place());
  std::vector<Range> ranges;
  ranges.reserve(plan.places.size());
  for (size_t i = 0; i < plan.places.size(); ++i) {
    const auto& [named, block, offset] = plan.places[i];
    const bool is_cast = cast && named.parameter->only_in_products;
    ranges.push_back(
        {offset, offset + named.parameter->size(), offset < plan.decaying, is_cast ? cast->values()[i] : at::Tensor()});
  }
  return ranges;
}

Pieces ParameterStore::PiecesOf(const Tensors& shards, const std::string& prefix) const {
  Pieces pieces;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    const int64_t first = mesh_.shards.rank() * shards[i].numel();
    for (const auto& [named, block, offset] : buckets_[i].plan.places) {
      const int64_t begin = std::max(offset, first);
      const int64_t end = std::min(offset + named.parameter->size(), first + shards[i].numel());
      if (begin < end)
        pieces.push_back({prefix + named.name, named.parameter->shape, begin - offset,
                          shards[i].slice(0, begin - first, end - first)});
    }
  }
  return pieces;
}

void ParameterStore::Initialize(uint64_t seed) {
  std::map<std::string, NamedParameter> by_name;
  for (const Bucket& bucket : buckets_) {
    for (const BucketPlan::Place& place : bucket.plan.places) by_name[place.named.name] = place.named;
  }
  for (const Piece& piece : PiecesOf(masters_, ""))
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
void ParameterStore::Fetch(size_t index) {
  Bucket& bucket = buckets_[index];
  bucket.WaitForWeights();
  bucket.SetPresent(true);
  if (bucket.cast) {
    const at::Tensor shard = memory_.offloaded() ? at::empty(source_[index].sizes(), device_) : source_[index];
    if (memory_.offloaded()) memory_.Upload(source_[index], shard);
    memory_.Evict(source_[index]);
    bucket.all_gather = bucket.cast->Fill(shard, mesh_.shards);
    return;
  }
  const at::Tensor own = OwnPart(bucket);
  if (!source_[index].is_alias_of(own)) memory_.Upload(source_[index], own);
  memory_.Evict(source_[index]);
  if (mesh_.shards.size() > 1) bucket.all_gather = mesh_.shards.GatherParts(bucket.weights, own);
}

void ParameterStore::Drop(Bucket& bucket) const {
  if (options_.zero_stage < 3 || !bucket.present) return;
  bucket.WaitForWeights();
  bucket.SetPresent(false);
}

void ParameterStore::Publish(const Tensors& shards) {
  source_ = shards;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    Drop(buckets_[i]);
    if (options_.zero_stage < 3) Fetch(i);
  }
  for (Bucket& bucket : buckets_) bucket.WaitForWeights();
}

void ParameterStore::With(const Tensors& shards, const std::function<void()>& work) {
  // Where the masters are the weights' own memory, the two trade places. That takes no more memory than a bucket.
  const auto use = [&](Tensors wanted) {
    for (size_t i = 0; i < shards.size(); ++i) {
      if (!buckets_[i].weights.defined() || !masters_[i].is_alias_of(buckets_[i].weights)) continue;
      const at::Tensor kept = shards[i].clone();
      shards[i].copy_(masters_[i]);
      masters_[i].copy_(kept);
      wanted[i] = masters_[i];
    }
    Publish(wanted);
  };
  use(shards);
  work();
  use(masters_);
}

void ParameterStore::Acquire(size_t block, Direction direction) {
  const size_t index = BucketOf(block);
  if (!buckets_[index].present) Fetch(index);
  // One bucket ahead.
  if (const size_t next = direction == Direction::kForward ? index + 1 : index - 1;
      next < buckets_.size() && !buckets_[next].present)
    Fetch(next);
  if (!buckets_[index].all_gather) return;
  const TimeSpan span("communication", "weights");
  buckets_[index].WaitForWeights();
}

void ParameterStore::Release(size_t block, Direction direction) {
  const size_t index = BucketOf(block);
  const BlockRange& blocks = buckets_[index].plan.blocks;
  // The pass in the other direction starts with the bucket at this end.
  if (direction == Direction::kForward ? block + 1 == blocks.end && index + 1 < buckets_.size()
                                       : block == blocks.begin && index > 0)
    Drop(buckets_[index]);
}

void ParameterStore::AddGradients(size_t block, const Tensors& gradients, MicroBatch micro_batch) {
  Bucket& bucket = buckets_[BucketOf(block)];
  std::vector<GradientSum::Term> terms;
  for (auto gradient = gradients.begin(); const BucketPlan::Place& place : bucket.plan.places) {
    if (place.block == block) terms.push_back({place.offset, place.named.parameter->shape, *gradient++});
  }
  // Each sum that is under way holds buffers of its own, unless it is a plain all-reduce. So the last one is finished
  // first. A bucket of one large block then takes all of its buffers after those are freed.
  const bool completes_bucket = block == bucket.plan.blocks.begin;
  const bool in_place = options_.zero_stage == 0 && !options_.bitwise && !options_.in_16_bits;
  if (completes_bucket && !in_place && !sums_.empty()) WaitForOldestReduce();
  bucket.gradients.Add(terms, micro_batch);
  if (!completes_bucket) return;
  GradientSum::PendingReduce pending = bucket.gradients.Send(micro_batch);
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
  for (const Bucket& bucket : buckets_) {
    const at::Tensor own = at::linalg_vector_norm(bucket.gradients.shard().view({-1, kRowLength}), 2, 1);
    const int64_t before = mesh_.shards.rank() * own.numel();
    const int64_t after = bucket.plan.length / kRowLength - before - own.numel();
    const at::Tensor all = mesh_.shards.size() == 1 ? own : at::constant_pad_nd(own, {before, after});
    parts.push_back(all.narrow(0, 0, bucket.plan.used / kRowLength));
  }
  const at::Tensor rows = at::cat(parts);
  mesh_.shards.AllReduce(rows)();
  const at::Tensor squares = rows.to(at::kDouble).square().sum().view({1});
  mesh_.pipeline.AllReduce(squares)();
  return squares[0].sqrt().to(at::kFloat);
}

}  // namespace dalle2
