#include "dalle2/kernels/sparse_attention.h"

#include <cmath>
#include <set>

#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/gpu/selection.h"
#include "torch/csrc/autograd/custom_function.h"

namespace dalle2 {
namespace {

using torch::autograd::AutogradContext;

// One block of the attention matrix, with [blocks, rows, head_dim] in each of q, k and v.
struct Part {
  at::Tensor weights;
  at::Tensor q;
  at::Tensor k;
  at::Tensor v;

  // `gradient` is that of the rows' output, and `pull` its dot product with that output (Dao et al., 2022, B.2).
  Tensors Backward(const at::Tensor& gradient, const at::Tensor& pull) const {
    const at::Tensor of_out = gradient.reshape(q.sizes());
    const at::Tensor of_logits = at::bmm(of_out, v.mT()).sub_(pull.reshape({q.size(0), -1, 1})).mul_(weights);
    return {at::bmm(of_logits, k), at::bmm(of_logits.mT(), q), at::bmm(weights.mT(), of_out)};
  }
};

// On contiguous [batch * heads, tokens, head_dim]. Plain autograd would copy the logits to join and to split them.
struct Blockwise : torch::autograd::Function<Blockwise> {
  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            int64_t prefix, const Tensors& tables, const c10::intrusive_ptr<IndexSum>& key_sum) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor& bias = tables[2];
    const int64_t blocks = q.size(0) * bias.size(0);
    const int64_t dim = q.size(2);
    const double scale = 1 / std::sqrt(static_cast<double>(dim));
    const auto first = [](const at::Tensor& x, int64_t count) { return x.narrow(1, 0, count); };
    const auto gathered = [&](const at::Tensor& x) { return x.index_select(1, tables[1]).view({blocks, -1, dim}); };

    Part text = {.q = first(q, prefix) * scale, .k = first(k, prefix), .v = first(v, prefix)};
    text.weights =
        at::baddbmm(at::full({prefix, prefix}, -INFINITY, q.options()).triu_(1), text.q, text.k.mT()).softmax(2);

    // One more column stands for all of a query's own block, so that one softmax weighs that against the prefix.
    Part across = {.q = q.index_select(1, tables[0]).mul_(scale), .k = first(k, prefix + 1), .v = first(v, prefix + 1)};
    Part own = {.q = across.q.view({blocks, -1, dim}), .k = gathered(k), .v = gathered(v)};
    const at::Tensor own_logits = at::bmm(own.q, own.k.mT());
    own_logits.unflatten(0, {-1, bias.size(0)}).add_(bias);
    own.weights = own_logits.softmax(2);
    const at::Tensor logits = at::bmm(across.q, across.k.mT());
    logits.select(2, prefix).copy_((own_logits.amax(2) - own.weights.amax(2).log_()).view({q.size(0), -1}));
    across.weights = logits.softmax(2);
    own.weights.mul_(across.weights.select(2, prefix).reshape({blocks, -1, 1}));
    across.weights.select(2, prefix).zero_();

    const at::Tensor rest = at::bmm(across.weights, across.v);
    rest.view({blocks, -1, dim}).baddbmm_(own.weights, own.v);
    at::Tensor out = at::cat({at::bmm(text.weights, text.v), rest.index_select(1, tables[3])}, 1);
    Tensors saved = {out, tables[0], tables[3], tables[4]};
    for (const Part& part : {text, across, own}) saved.insert(saved.end(), {part.weights, part.q, part.k, part.v});
    context->save_for_backward(saved);
    context->saved_data["key_sum"] = c10::IValue::make_capsule(key_sum);
    return out;
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const auto part = [&](int i) { return Part{saved[4 * i], saved[4 * i + 1], saved[4 * i + 2], saved[4 * i + 3]}; };
    const int64_t prefix = part(1).q.size(1);
    const at::Tensor gradient = gradients[0].contiguous();
    const at::Tensor pull = (gradient * saved[0]).sum(2);
    const Tensors text = part(1).Backward(gradient.narrow(1, 0, prefix), pull.narrow(1, 0, prefix));
    const at::Tensor of_rest = gradient.index_select(1, saved[1]).index_fill_(1, saved[3], 0);
    const at::Tensor rest_pull = pull.index_select(1, saved[1]).index_fill_(1, saved[3], 0);
    const Tensors across = part(2).Backward(of_rest, rest_pull);
    Tensors own = part(3).Backward(of_rest, rest_pull);

    for (at::Tensor& blocks : own) blocks = blocks.view({gradient.size(0), -1, gradient.size(2)});
    const auto key_sum = c10::static_intrusive_pointer_cast<IndexSum>(context->saved_data["key_sum"].toCapsule());
    Tensors result(6);
    result[0] = at::cat({text[0], own[0].add_(across[0]).index_select(1, saved[2])}, 1);
    for (const int i : {1, 2})
      result[i] = at::cat({text[i] + across[i].narrow(1, 0, prefix), key_sum->Apply(own[i])}, 1);
    result[0].mul_(1 / std::sqrt(static_cast<double>(gradient.size(2))));
    return result;
  }
};

// Each list is filled up with its first entry.
at::Tensor Table(SparseAttention::Groups lists) {
  const size_t length = std::ranges::max(lists, {}, &std::vector<int64_t>::size).size();
  Tensors rows;
  for (std::vector<int64_t>& list : lists) {
    list.resize(length, int64_t{list[0]});
    rows.push_back(at::tensor(list, at::kLong));
  }
  return at::stack(rows);
}

}  // namespace

SparseAttention::SparseAttention(int64_t tokens, int64_t prefix, const Groups& groups, const Sees& sees)
    : prefix_(prefix) {
  const at::Tensor mask = at::ones({tokens, tokens}, at::kBool).tril_();
  auto seen = mask.accessor<bool, 2>();
  Groups keys;
  for (const std::vector<int64_t>& group : groups) {
    std::set<int64_t> wanted(group.begin(), group.end());
    for (const int64_t query : group) {
      for (int64_t key = prefix; key < query; ++key) {
        seen[query][key] = sees(query, key);
        if (seen[query][key]) wanted.insert(key);
      }
    }
    keys.emplace_back(wanted.begin(), wanted.end());
  }
  const at::Tensor query_table = Table(groups);
  const at::Tensor key_table = Table(keys);
  const at::Tensor hidden = ~mask.index({query_table.unsqueeze(2), key_table.unsqueeze(1)});
  std::vector<int64_t> places(tokens - prefix);
  std::vector<int64_t> fillers;
  Groups key_places(tokens - prefix);
  for (int64_t g = 0, size = query_table.size(1); g < std::ssize(groups); ++g) {
    hidden[g].slice(1, std::ssize(keys[g])).fill_(true);
    for (int64_t i = 0; i < std::ssize(groups[g]); ++i) places[groups[g][i] - prefix] = g * size + i;
    for (int64_t i = std::ssize(groups[g]); i < size; ++i) fillers.push_back(g * size + i);
    for (int64_t i = 0; i < std::ssize(keys[g]); ++i)
      key_places[keys[g][i] - prefix].push_back(g * key_table.size(1) + i);
  }
  const int64_t blockwise_pairs = prefix * prefix + query_table.numel() * (prefix + key_table.size(1));
  is_short_ = tokens * tokens / 2 <= 4 * blockwise_pairs;
  tiles_ = PlanAttentionTiles(mask, prefix, groups, keys);
  mask_ = Constant(mask);
  queries_ = Constant(query_table.flatten());
  keys_ = Constant(key_table.flatten());
  bias_ = Constant(at::zeros(hidden.sizes()).masked_fill_(hidden, -INFINITY));
  places_ = Constant(at::tensor(places, at::kLong));
  fillers_ = Constant(at::tensor(fillers, at::kLong));
  key_sum_ = c10::make_intrusive<IndexSum>(key_places, key_table.numel());
}

at::Tensor SparseAttention::AttendFused(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
  const int64_t tokens = q.size(2);
  if (!fused_bias_.defined() || !fused_bias_.options().type_equal(q.options())) {
    // The kernel wants aligned rows.
    const int64_t stride = (tokens + 15) / 16 * 16;
    fused_bias_ = at::full({tokens, stride}, -INFINITY, q.options()).narrow(1, 0, tokens);
    fused_bias_.masked_fill_(Mask(q.device()), 0);
  }
  const at::Tensor bias = fused_bias_.expand({q.size(0), q.size(1), -1, -1});
  if (!q.is_cuda()) return at::scaled_dot_product_attention(q, k, v, bias);
  // The public function takes a mask or is_causal. With both, the kernel skips the tiles above the diagonal.
  return std::get<0>(at::_scaled_dot_product_efficient_attention(q, k, v, bias, /*compute_log_sumexp=*/true,
                                                                 /*dropout_p=*/0, /*is_causal=*/true));
}

at::Tensor SparseAttention::Attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
  if (is_short_ && q.size(3) % 8 == 0 && gpu::Uses(gpu::kBiasedAttention, q)) return AttendFused(q, k, v);
  if (RoutinesFor(q) != nullptr) return AttendByTiles(q, k, v, tiles_);
  Tensors tables;
  for (const Constant* table : {&queries_, &keys_, &bias_, &places_, &fillers_})
    tables.push_back(table->On(q.device()));
  const auto flat = [](const at::Tensor& x) { return x.contiguous().flatten(0, 1); };
  return Blockwise::apply(flat(q), flat(k), flat(v), prefix_, tables, key_sum_).view(q.sizes());
}

}  // namespace dalle2
