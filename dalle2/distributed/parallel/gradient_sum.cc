#include "dalle2/distributed/parallel/gradient_sum.h"

#include "dalle2/kernels/gpu/updates.h"

namespace dalle2 {

GradientSum::GradientSum(int64_t length, const Mesh& mesh, const Options& options, at::Device device)
    : length_(length), mesh_(mesh), options_(options) {
  const int64_t own = length / mesh.shards.size();
  if (!options.sends_each_micro_batch()) whole_ = at::zeros({length}, device);
  shard_ = whole_.defined() ? whole_.narrow(0, mesh.shards.rank() * own, own) : at::zeros({own}, device);
}

void GradientSum::Add(const std::vector<Term>& terms, MicroBatch micro_batch) {
  if (terms.empty()) return;
  if (!whole_.defined()) whole_ = at::zeros({length_}, shard_.options());
  const bool overwrites = micro_batch.first() || options_.sends_each_micro_batch();
  Tensors sums;
  Tensors gradients;
  for (const auto& [offset, shape, gradient] : terms) {
    sums.push_back(whole_.narrow(0, offset, c10::multiply_integers(shape)).view(shape));
    gradients.push_back(gradient);
  }
  gpu::CopyEach(sums, gradients, overwrites ? gpu::Write::kOverwrite : gpu::Write::kAdd);
}

GradientSum::PendingReduce GradientSum::Send(MicroBatch micro_batch) {
  const bool each = options_.sends_each_micro_batch();
  if (!each && !micro_batch.last()) return {};
  if (options_.zero_stage == 0 && !each) return SumReplicas();
  at::Tensor whole = each ? std::exchange(whole_, {}) : whole_;
  if (!whole.defined()) whole = at::zeros({length_}, shard_.options());  // Its blocks have no parameters.
  if (options_.bitwise) return SumInTree(whole, micro_batch);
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

// The tree's leaves are the micro-batches of the global batch. It first joins those whose numbers differ in the highest
// bit, and last in the lowest. The highest bits are the rank, however many there are, so the tree is always the same.
GradientSum::PendingReduce GradientSum::SumInTree(const at::Tensor& whole, MicroBatch micro_batch) {
  const at::Tensor received = at::empty_like(whole);
  return {[this, wait = mesh_.data.AllToAll(received, whole), whole, received, micro_batch] {
    wait();
    at::Tensor rows = received.view({mesh_.data.size(), -1});
    while (rows.size(0) > 1) rows = rows.chunk(2)[0] + rows.chunk(2)[1];
    at::Tensor sum = rows[0];
    for (int bits = micro_batch.index; bits % 2 == 1; bits /= 2) {
      sum = sum + subtrees_.back();
      subtrees_.pop_back();
    }
    if (!micro_batch.last()) {
      subtrees_.push_back(sum);
      return PendingReduce();
    }
    if (options_.zero_stage > 0) {
      shard_.copy_(sum);
      return PendingReduce();
    }
    return PendingReduce{[gathered = mesh_.data.GatherParts(shard_, sum), sum] {
      gathered();
      return PendingReduce();
    }};
  }};
}

int BitwiseOrder(int index, int count) {
  int reversed = 0;
  for (int bit = 1; bit < count; bit *= 2, index /= 2) reversed = 2 * reversed + index % 2;
  return reversed;
}

}  // namespace dalle2
