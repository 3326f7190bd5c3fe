#include "dalle2/model/dalle/transformer.h"

#include <array>

#include "dalle2/base/status.h"
#include "dalle2/model/dalle/positions.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

using Names = std::vector<std::string>;

Span SpanOf(const at::Tensor& input) {
  const auto* values = input.data_ptr<int64_t>();
  return {values[0], values[1], values[2] != 0};
}

// Writes `x` into `cache` at `first` along dimension -2, and returns all up to its end.
at::Tensor Remember(const at::Tensor& cache, const at::Tensor& x, int64_t first, int64_t length) {
  if (first == 0) {
    std::vector<int64_t> shape = x.sizes().vec();
    shape[shape.size() - 2] = length;
    cache.set_data(at::empty(shape, x.options()));
  }
  cache.narrow(-2, first, x.size(-2)).copy_(x);
  return cache.narrow(-2, 0, first + x.size(-2));
}

// Parameters that several blocks may use. Then a block of their own hands them out as values, so that they are sharded,
// cross a pipeline's cuts and add up their gradients like anything else.
class Weights : public Module {
 public:
  void Declare(const std::string& name, std::vector<int64_t> shape, Init init) {
    names_.push_back(name);
    values_.push_back(AddParameter(name, std::move(shape), init));
  }
  // With `only_in_products`, as Module::AddProductParameter.
  void DeclareLinear(const std::string& name, int64_t in, int64_t out, Bias bias, bool only_in_products) {
    const auto declare = [&](const char* suffix, const std::vector<int64_t>& shape) {
      if (!only_in_products) return Declare(name + suffix, shape, ByFanIn(in));
      names_.push_back(name + suffix);
      values_.push_back(AddProductParameter(name + suffix, shape, ByFanIn(in)));
    };
    declare(".weight", {out, in});
    if (bias == Bias::kYes) declare(".bias", {out});
  }

  const Names& names() const { return names_; }
  Tensors values() const {
    Tensors all;
    for (const at::Tensor* value : values_) all.push_back(*value);
    return all;
  }

 private:
  Names names_;
  std::vector<const at::Tensor*> values_;
};

// Attention or a feed-forward layer.
struct Branch {
  int layer;
  bool attends;

  std::string Name(const DalleConfig& config) const {
    if (config.reversible()) return absl::StrCat("transformer.layers.blocks.", layer, attends ? ".f.net" : ".g.net");
    return absl::StrCat("transformer.layers.layers.", layer, attends ? ".0" : ".1");
  }

  // The first that has its weights, and whether any other does.
  std::pair<Branch, bool> Owner(const DalleConfig& config) const {
    const auto& ids = attends ? config.shared_attn_ids() : config.shared_ff_ids();
    return {{static_cast<int>(std::ranges::find(ids, ids[layer]) - ids.begin()), attends},
            std::ranges::count(ids, ids[layer]) > 1};
  }

  // Each of Python's wrappers adds a level to their names.
  std::shared_ptr<Weights> DeclareWeights(const DalleConfig& config) const {
    const std::string stem = absl::StrCat(Name(config), ".fn.fn", config.shift_tokens() ? ".fn.fn" : "");
    const int64_t dim = config.dim();
    const int64_t inner = int64_t{config.heads()} * config.dim_head();
    auto weights = std::make_shared<Weights>();
    // The gradients of shared weights are added up over the layers, which must be done in fp32.
    const bool shared = Owner(config).second;
    if (attends) {
      weights->DeclareLinear(stem + ".fn.to_qkv", dim, 3 * inner, Bias::kNo, !shared);
      weights->DeclareLinear(stem + ".fn.to_out.0", inner, dim, Bias::kYes, !shared);
    } else {
      weights->DeclareLinear(stem + ".net.0", dim, 8 * dim, Bias::kYes, !shared);
      weights->DeclareLinear(stem + ".net.3", 4 * dim, dim, Bias::kYes, !shared);
    }
    return weights;
  }
};

// LayerScale's start (Touvron et al., 2021).
double FirstScale(int layer) {
  if (layer < 18) return 0.1;
  return layer < 24 ? 1e-5 : 1e-6;
}

class Residual : public Module {
 public:
  struct Pass {
    Span span;
    at::Tensor earlier;  // The caches.
    at::Tensor keys_and_values;
    Tensors weights;
  };

  Residual(const DalleConfig& config, const Branch& branch, std::shared_ptr<const Positions> positions)
      : config_(config),
        branch_(branch),
        positions_(std::move(positions)),
        scale_(AddParameter("scale", {1, 1, config.dim()}, Init::Constant(FirstScale(branch.layer)))),
        norm_(Add<LayerNorm>("fn.norm", config.dim())),
        out_norm_(config.sandwich_norm() ? Add<LayerNorm>("fn.norm_out", config.dim()) : nullptr) {}

  // Adds what it makes of `x` to `stream`.
  at::Tensor Forward(const at::Tensor& stream, const at::Tensor& x, const Pass& pass, const Rng& rng) const {
    at::Tensor h = norm_->Forward(x);
    if (config_.shift_tokens()) {
      const at::Tensor half = h.narrow(2, 0, h.size(2) / 2);
      h = positions_->Shifted(
          h, pass.span.caches ? Remember(pass.earlier, half, pass.span.first, positions_->length()) : half);
    }
    h = branch_.attends ? Attend(h, pass, rng) : FeedForward(h, pass.weights, rng);
    return out_norm_ == nullptr ? at::addcmul(stream, h.to(at::kFloat), *scale_)
                                : out_norm_->AddScaledTo(stream, h, *scale_);
  }

 private:
  at::Tensor FeedForward(const at::Tensor& x, const Tensors& w, const Rng& rng) const {
    const at::Tensor gated = Gated(at::linear(x, w[0], w[1]), Activation::kGelu);
    return at::linear(rng.Dropout(gated, config_.ff_dropout()), w[2], w[3]);
  }

  at::Tensor Attend(const at::Tensor& x, const Pass& pass, const Rng& rng) const {
    const int64_t first = pass.span.first;
    const int64_t end = first + x.size(1);
    at::Tensor joined = at::linear(x, pass.weights[0]).unflatten(2, {3, config_.heads(), -1}).permute({2, 0, 3, 1, 4});
    if (config_.rotary_emb()) joined = positions_->Rotated(joined, first);  // The values too, as in the original.
    Tensors qkv = joined.unbind(0);
    if (pass.span.caches) {
      const at::Tensor all = Remember(pass.keys_and_values, joined.slice(0, 1), first, positions_->length());
      qkv = {qkv[0], all[0], all[1]};
    }
    const SparseAttention* pattern = positions_->Pattern(config_.attn_types(branch_.layer));
    at::Tensor out;
    if (pattern == nullptr) {
      CHECK(first == 0 || x.size(1) == 1);
      out = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/first == 0);
    } else if (x.size(1) == positions_->length()) {
      out = pattern->Attend(qkv[0], qkv[1], qkv[2]);
    } else {
      out = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2],
                                             pattern->Mask(x.device()).slice(0, first, end).slice(1, 0, end));
    }
    return rng.Dropout(at::linear(MergeHeads(out), pass.weights[1], pass.weights[2]), config_.attn_dropout());
  }

  DalleConfig config_;
  Branch branch_;
  std::shared_ptr<const Positions> positions_;
  const at::Tensor* scale_;
  const LayerNorm* norm_;
  const LayerNorm* out_norm_;
};

int64_t TextVocabulary(const DalleConfig& config) { return int64_t{config.num_text_tokens()} + config.text_seq_len(); }

// `tables` are the text's and the image's, and `positions` the text's, the rows' and the columns', or none.
at::Tensor Embed(const DalleConfig& config, const at::Tensor& tokens, int64_t first, const Tensors& tables,
                 const Tensors& positions) {
  const int64_t text = std::clamp<int64_t>(config.text_seq_len() + 1 - first, 0, tokens.size(1));
  at::Tensor x =
      at::cat({at::embedding(tables[0], tokens.slice(1, 0, text)), at::embedding(tables[1], tokens.slice(1, text))}, 1);
  if (!positions.empty())
    x = x + at::cat({positions[0], (positions[1] + positions[2]).flatten(0, 2)}).narrow(0, first, x.size(1));
  return config.stable() ? x * 0.1 + x.detach() * 0.9 : x;  // Zeng et al. (2022).
}

// Each position is scored only for the kind of token that follows it.
Tensors Logits(const DalleConfig& config, const LayerNorm& norm, const at::Tensor& stream, const Span& span,
               const Tensors& w) {
  at::Tensor x = stream.slice(1, span.wanted - span.first);
  if (config.stable()) x = x / x.detach().amax(2, /*keepdim=*/true);
  const int64_t text = std::clamp<int64_t>(config.text_seq_len() - span.wanted, 0, x.size(1));
  const Tensors parts = norm.Forward(x).tensor_split(at::IntArrayRef(text), 1);
  const std::vector<int64_t> sizes = {TextVocabulary(config), config.num_image_tokens()};
  const Tensors weight = w[0].split_with_sizes(sizes);
  const Tensors bias = w[1].split_with_sizes(sizes);
  // Casting the text's weights would cost generation more than all else.
  return {text == 0 ? x.new_empty({x.size(0), 0, sizes[0]}) : at::linear(parts[0], weight[0], bias[0]),
          at::linear(parts[1], weight[1], bias[1])};
}

class DalleBuilder {
 public:
  explicit DalleBuilder(const DalleConfig& config) : config_(config), positions_(std::make_shared<Positions>(config)) {}

  Network Build() && {
    const auto output = std::make_shared<Weights>();
    output->DeclareLinear("to_logits.1", config_.dim(), TextVocabulary(config_) + config_.num_image_tokens(),
                          Bias::kYes, !config_.share_input_output_emb());
    AddEmbedding(output);
    // A reversible network has two streams. Each branch reads the newer one and adds to the older.
    std::array<std::string, 2> streams = {"embedding", "embedding"};
    for (int layer = 0; layer < config_.depth(); ++layer) {
      for (const bool attends : {true, false}) {
        const std::string name = AddBranch({layer, attends}, streams);
        streams = {config_.reversible() ? streams[1] : name, name};
      }
    }
    const auto norm = std::make_shared<LayerNorm>(config_.dim());
    const auto forward = [config = config_, norm](const Tensors& in, const Tensors& w, const Rng&) {
      return Logits(config, *norm, config.reversible() ? (in[0] + in[1]) / 2 : in[1], SpanOf(in[2]), w);
    };
    Add({.name = "to_logits",
         .reads = {streams[0], streams[1], "span"},
         .writes = {"text_logits", "image_logits"},
         .parameters = norm->Parameters("to_logits.0"),
         .module = norm},
        output, config_.share_input_output_emb(), forward);
    return std::move(network_);
  }

 private:
  using Function = std::function<Tensors(const Tensors& in, const Tensors& weights, const Rng&)>;

  void Add(Block block, const std::shared_ptr<Weights>& weights, bool shared, Function function) {
    const Names& names = weights->names();
    if (shared && !network_.LastReader(names[0])) {
      // Copies, since a sharded block's own weights are gone after it has run.
      const auto hand_out = [weights](const Tensors&, const Rng&) {
        Tensors copies = weights->values();
        for (at::Tensor& value : copies) value = value.clone();
        return copies;
      };
      network_.Add({block.name + ".shared", {}, names, hand_out, weights->Parameters(), weights});
    }
    block.forward = [function = std::move(function), weights, shared, own = std::ssize(block.reads)](const Tensors& in,
                                                                                                     const Rng& rng) {
      return function(in, shared ? Tensors(in.begin() + own, in.end()) : weights->values(), rng);
    };
    if (shared) {
      block.reads.insert(block.reads.end(), names.begin(), names.end());
    } else {
      std::ranges::move(weights->Parameters(), std::back_inserter(block.parameters));
    }
    network_.Add(std::move(block));
  }

  void AddEmbedding(const std::shared_ptr<Weights>& output) {
    const int64_t dim = config_.dim();
    const auto positions = std::make_shared<Weights>();
    if (!config_.rotary_emb()) {
      positions->Declare("text_pos_emb.weight", {positions_->text(), dim}, Init::Normal());
      positions->Declare("image_pos_emb.weights_0", {1, config_.image_fmap_size(), 1, dim}, Init::Normal());
      positions->Declare("image_pos_emb.weights_1", {1, 1, config_.image_fmap_size(), dim}, Init::Normal());
    }
    const auto tables = std::make_shared<Weights>();
    tables->Declare("text_emb.weight", {TextVocabulary(config_), dim}, Init::Normal());
    tables->Declare("image_emb.weight", {config_.num_image_tokens(), dim}, Init::Normal());
    const bool shared = config_.share_input_output_emb();
    const auto forward = [config = config_, positions, shared](const Tensors& in, const Tensors& w, const Rng&) {
      const Tensors both = shared ? w[0].split_with_sizes({TextVocabulary(config), config.num_image_tokens()}) : w;
      return Tensors{Embed(config, in[0], SpanOf(in[1]).first, both, positions->values())};
    };
    Add({.name = "embedding",
         .reads = {"tokens", "span"},
         .writes = {"embedding"},
         .parameters = positions->Parameters(),
         .module = positions},
        shared ? output : tables, shared, forward);
  }

  std::string AddBranch(const Branch& branch, const std::array<std::string, 2>& streams) {
    std::string name = branch.Name(config_);
    const auto [owner, shared] = branch.Owner(config_);
    std::shared_ptr<Weights>& weights = weights_[owner.Name(config_)];
    if (weights == nullptr) weights = owner.DeclareWeights(config_);
    const auto module = std::make_shared<Residual>(config_, branch, positions_);
    const auto forward = [module, reversible = config_.reversible()](const Tensors& in, const Tensors& w,
                                                                     const Rng& rng) {
      return Tensors{module->Forward(in[reversible ? 0 : 1], in[1], {SpanOf(in[2]), in[3], in[4], w}, rng)};
    };
    Add({.name = name,
         .reads = {streams[0], streams[1], "span", name + ".earlier", name + ".kv"},
         .writes = {name},
         .parameters = module->Parameters(name),
         .module = module},
        weights, shared, forward);
    return name;
  }

  const DalleConfig& config_;
  std::shared_ptr<const Positions> positions_;
  std::map<std::string, std::shared_ptr<Weights>> weights_;
  Network network_;
};

// `usual` gives each layer's value if the list is empty.
absl::Status Cycle(std::string_view key, google::protobuf::RepeatedField<int>& list, int depth, int (*usual)(int)) {
  const int given = list.size();
  if (given > depth)
    return BadInput("dalle.", key, " has ", given, " values for ", depth, " layers. Shorten it, or raise dalle.depth.");
  for (int layer = given; layer < depth; ++layer) list.Add(given == 0 ? usual(layer) : list[layer % given]);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DalleConfig> ResolveDalle(DalleConfig config) {
  const auto own = [](int layer) { return layer; };
  RETURN_IF_ERROR(
      Cycle("attn_types", *config.mutable_attn_types(), config.depth(), [](int) -> int { return DalleConfig::full; }));
  RETURN_IF_ERROR(Cycle("shared_attn_ids", *config.mutable_shared_attn_ids(), config.depth(), own));
  RETURN_IF_ERROR(Cycle("shared_ff_ids", *config.mutable_shared_ff_ids(), config.depth(), own));
  if (config.shift_tokens() && config.dim() % 4 != 0)
    return BadInput("dalle.shift_tokens needs dalle.dim to be a multiple of 4.");
  if (config.rotary_emb() && config.dim_head() < 6)
    return BadInput("dalle.rotary_emb needs dalle.dim_head to be at least 6.");
  const DalleSamplerConfig& sampler = config.sampler();
  if (sampler.cond_scale() != 1 && config.null_cond_prob() == 0) {
    return BadInput("dalle.sampler.cond_scale is ", sampler.cond_scale(),
                    ", but guidance needs a model that is also trained without captions. Set it to 1, or train with "
                    "dalle.null_cond_prob above 0.");
  }
  if (const int tokens = config.image_fmap_size() * config.image_fmap_size(); sampler.prime_tokens() >= tokens)
    return BadInput("dalle.sampler.prime_tokens must be below the ", tokens, " tokens of an image.");
  return config;
}

Network BuildDalle(const DalleConfig& resolved) { return DalleBuilder(resolved).Build(); }

TensorMap PassInputs(const DalleConfig& resolved, const Span& span, at::Device device) {
  TensorMap inputs = {{"span", span.AsInput()}};
  for (int i = 0; i < 2 * resolved.depth(); ++i) {
    for (const char* cache : {".earlier", ".kv"})
      inputs[Branch{i / 2, i % 2 == 0}.Name(resolved) + cache] = at::empty({0}, device);
  }
  return inputs;
}

std::map<std::string, std::string> DalleAliases(const DalleConfig& resolved) {
  std::map<std::string, std::string> aliases;
  for (int i = 0; i < 2 * resolved.depth(); ++i) {
    const Branch branch = {i / 2, i % 2 == 0};
    const Names theirs = branch.DeclareWeights(resolved)->names();
    const Names ours = branch.Owner(resolved).first.DeclareWeights(resolved)->names();
    for (size_t j = 0; j < ours.size() && theirs != ours; ++j) aliases[theirs[j]] = ours[j];
  }
  for (const std::string end : {"weight", "bias"}) {
    if (resolved.share_input_output_emb())
      aliases["text_emb.linear." + end] = aliases["image_emb.linear." + end] = "to_logits.1." + end;
  }
  return aliases;
}

}  // namespace dalle2
