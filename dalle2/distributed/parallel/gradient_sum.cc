#include "dalle2/distributed/parallel/gradient_sum.h"

#include "dalle2/kernels/gpu/updates.h"

namespace dalle2 {

GradientSum::GradientSum(int64_t length, const Mesh& mesh, const Options& options, at::Device device)
    : length_(length), mesh_(mesh), options_(options) {
  const int64_t own = length / mesh.shards.size();
  if (!options.buffers_each_micro_batch()) whole_ = at::zeros({length}, device);
  shard_ = whole_.defined() ? whole_.narrow(0, mesh.shards.rank() * own, own) : at::zeros({own}, device);
  for (const TreeRound& round : options.rounds) round_ranks_.push_back(at::tensor(round.ranks).to(device));
}

void GradientSum::Add(const std::vector<Term>& terms, MicroBatch micro_batch) {
  if (terms.empty() || micro_batch.is_filler) return;
  if (!whole_.defined()) whole_ = at::zeros({length_}, shard_.options());
  const bool overwrites = micro_batch.first() || options_.buffers_each_micro_batch();
  Tensors sums;
  Tensors gradients;
  for (const auto& [offset, shape, gradient] : terms) {
    sums.push_back(whole_.narrow(0, offset, c10::multiply_integers(shape)).view(shape));
    gradients.push_back(gradient);
  }
  gpu::CopyEach(sums, gradients, overwrites ? gpu::Write::kOverwrite : gpu::Write::kAdd);
}

GradientSum::PendingReduce GradientSum::Send(MicroBatch micro_batch) {
  const bool each = options_.buffers_each_micro_batch();
  if (!each && !micro_batch.last()) return {};
  if (options_.zero_stage == 0 && !each) return SumReplicas();
  at::Tensor whole = each ? std::exchange(whole_, {}) : whole_;
  if (!whole.defined()) whole = at::zeros({length_}, shard_.options());  // A filler, or blocks with no parameters.
  if (options_.bitwise()) return SumInTree(whole, micro_batch);
  whole = ForWire(whole);
  const at::Tensor part = at::empty(shard_.sizes(), whole.options());
  return {[this, wait = mesh_.shards.ReduceScatter(part, whole), whole, part, micro_batch,
           adds = each && !micro_batch.first()] {
    wait();
    if (adds) {
      shard_.add_(part);
    } else {
      shard_.copy_(part);
    }
    return micro_batch.last() && mesh_.replicas.size() > 1 ? SumReplicas() : PendingReduce();
  }};
}

GradientSum::PendingReduce GradientSum::SumReplicas() {
  const at::Tensor sent = ForWire(shard_);
  return {[this, wait = mesh_.replicas.AllReduce(sent), sent] {
    wait();
    if (!sent.is_same(shard_)) shard_.copy_(sent);
    return PendingReduce();
  }};
}

GradientSum::PendingReduce GradientSum::SumInTree(const at::Tensor& whole, MicroBatch micro_batch) {
  if (!micro_batch.is_filler) own_sum_.Add(whole.unsqueeze(0), 1);
  int done = 0;
  for (size_t round = 0; round < options_.rounds.size(); ++round) {
    done += options_.rounds[round].micro_batches;
    if (done == micro_batch.index + 1) return ExchangeSubtrees(own_sum_.empty() ? whole : own_sum_.Take(), round);
  }
  return {};
}

// Each rank gets one part of all ranks' sums, and adds those to its tree. After the last round, the replicas of a shard
// have a part of it each, and gather it.
GradientSum::PendingReduce GradientSum::ExchangeSubtrees(at::Tensor subtree, size_t round) {
  // Rank r holds shard r % shards, so the parts are sent in that order. Only hybrid sharding makes this a copy.
  subtree = subtree.view({mesh_.shards.size(), mesh_.replicas.size(), -1}).transpose(0, 1).contiguous().view(-1);
  const at::Tensor received = at::empty_like(subtree);
  return {[this, wait = mesh_.data.AllToAll(received, subtree), subtree, received, round] {
    wait();
    at::Tensor rows = received.view({mesh_.data.size(), -1});
    if (rows.size(0) > 1) rows = rows.index_select(0, round_ranks_[round]);
    part_sum_.Add(rows, options_.rounds[round].micro_batches);
    if (round + 1 < options_.rounds.size()) return PendingReduce();
    const at::Tensor part = part_sum_.Take();
    return PendingReduce{[gathered = mesh_.replicas.GatherParts(shard_, part), part] {
      gathered();
      return PendingReduce();
    }};
  }};
}

}  // namespace dalle2
