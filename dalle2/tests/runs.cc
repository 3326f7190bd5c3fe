#include "dalle2/tests/runs.h"

#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/model/t5/t5.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/tests/tiny_encoders.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

std::string TinyConfig(const ShardSet& data) {
  return absl::Substitute(R"(
      seed: 3
      decoder {
        unet { dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 resnet_groups: 2 attn_heads: 2 attn_dim_head: 4 sparse_attn: true
               image_embed_dim: $2 self_cond: true init_cross_embed_kernel_sizes: [1, 3] }
        diffusion { timesteps: 50 prediction: v }
        sampler { steps: 3 cond_scale: 2 }
      }
      data { url: "$0" image_embeddings_url: "$1" image_size: 8 random_crop {} flip: true shuffle_samples: 9 }
      train { global_batch_size: 6 steps: 12 threads: 1 }
      optimizer { lr: 2e-3 warmup_steps: 4 cosine_decay_steps: 20 }
      ema { update_every: 2 update_after_step: 1 }
      validation { every_steps: 4 }
      grid { pictures: 2 }
      log { every_steps: 1 }
      parallel { bucket_mib: 0.05 })",
                          data.data().string(), data.embeddings().string(), ShardSet::kEmbedDim);
}

// Imagen's heads are 32 wide. With 4, its cosine attention loses four digits of fp32 within a single backward pass.
Arguments AsFamily(const std::string& family) {
  if (family == "vae")
    return {
        "vae={discrete {num_tokens: 9 codebook_dim: 4 hidden_dim: 6 num_layers: 1 num_resnet_blocks: 1 "
        "kl_div_loss_weight: 0.01 anneal_rate: 0.05}}",
        "data.image_embeddings_url="};
  if (family == "dalle") {
    const std::string dalle =
        "dalle={dim: 8 depth: 4 heads: 2 dim_head: 6 attn_types: [axial_col, full, conv_like] num_text_tokens: 40 "
        "text_seq_len: 6 num_image_tokens: 9 image_fmap_size: 4 "
        "shift_tokens: true rotary_emb: true reversible: true attn_dropout: 0.1 ff_dropout: 0.1 shared_attn_ids: [0, "
        "1, 2] shared_ff_ids: [0, 1, 1, 2] share_input_output_emb: true null_cond_prob: 0.2 sampler {cond_scale: 2}}";
    return {dalle, "data.image_embeddings_url=", "encoder.vae=" + TinyVae().string(),
            "encoder.tokenizer=" + TinyTokenizer().string()};
  }
  if (family == "imagen" || family == "elucidated") {
    const std::string imagen =
        "imagen={unet {dim: 8 dim_mults: [1, 2] num_resnet_blocks: 0 attn_heads: 1 attn_dim_head: 32 text_embed_dim: 8 "
        "max_text_len: 12 attn_pool_num_latents: 2 "
        "layer_attns: [false, true] use_linear_attn: true self_cond: true init_cross_embed_kernel_sizes: [1, 3]} "
        "diffusion {pred_objective: v} sampler {steps: 3 cond_scale: 2}}";
    Arguments base = {imagen, "data.image_embeddings_url=", "encoder.t5=" + TinyT5().string()};
    if (family == "imagen") return base;
    return base + Arguments{"imagen.elucidated={}", "imagen.upsampler={from_size: 8 crop_size: 12}",
                            "imagen.unet.use_linear_cross_attn=true", "data.image_size=16"};
  }
  if (family == "dit") {
    const std::string dit =
        "dit={transformer {num_layers: 2 num_attention_heads: 2 attention_head_dim: 6 caption_channels: 8 "
        "max_text_len: 12 use_additional_conditions: true} diffusion {prediction: flow flow_shift: 2 logit_normal {}} "
        "sampler {steps: 3 cond_scale: 2} cond_drop_prob: 0.3}";
    return {dit, "data.image_embeddings_url=", "encoder.t5=" + TinyT5().string()};
  }
  if (family == "latent")
    return {"decoder.latent={stride: 2 scale: 2}", "decoder.unet.channels=4", "encoder.vae=" + TinyVae().string()};
  if (family == "aligned") {
    return {"decoder.latent={stride: 2}", "decoder.unet.channels=4", "encoder.vae=" + TinyAutoencoderKl().string(),
            "decoder.repa={hidden_dim: 6 feature_dim: 8 image_size: 42}",
            "encoder.dinov2=" + TinyPatchDinov2().string()};
  }
  if (family == "upsampler") {
    return {"decoder.upsampler={from_size: 4 crop_size: 6 blur_sigma: [0.4, 1] blur_kernel_size: [1, 5]}",
            "decoder.unet.lowres_noise_cond=true",
            "decoder.unet.cond_on_text_encodings=true",
            "decoder.unet.text_embed_dim=8",
            "decoder.unet.max_text_len=6",
            "decoder.unet.image_embed_dim=",
            "data.image_embeddings_url=",
            "encoder.clip=" + TinyClip().string()};
  }
  if (family == "prior") {
    const std::string prior =
        "prior={net {dim: 8 depth: 2 heads: 2 dim_head: 4 max_text_len: 6 self_cond: true attn_dropout: 0.1 "
        "ff_dropout: 0.1 normformer: true} diffusion {timesteps: 50} sampler {steps: 3 cond_scale: 1.5} "
        "text_cond_drop_prob: 0.2 image_cond_drop_prob: 0.2}";
    return {prior,
            "data.image_embeddings_url=", "data.random_crop=", "data.flip=", "encoder.clip=" + TinyClip().string()};
  }
  if (family == "clip")
    return {
        "clip={embed_dim: 8 vision {width: 8 layers: 1 heads: 2 patch_size: 4} text {width: 8 layers: 1 "
        "context_length: 6}}",
        "data.image_embeddings_url="};
  return {};
}

namespace {

TensorMap PatternWeights(const std::vector<NamedParameter>& parameters, const std::string& variant,
                         const std::string& prefix = "") {
  TensorMap weights;
  for (const auto& [name, parameter] : parameters)
    weights[prefix + name] = PatternWeight(variant + name, parameter->shape);
  return weights;
}

}  // namespace

Path TinyT5(const std::string& variant) {
  Path folder = NewFolder();
  Put(folder / "config.json",
      R"({"vocab_size": 50, "d_model": 8, "d_kv": 3, "d_ff": 10, "num_layers": 1, "num_heads": 2})");
  Put(folder / "spiece.model", Contents("dalle2/tests/testdata/spiece.model"));
  const Network network = BuildT5({50, 8, 2, 3, 10, 1, 32, 128, 1e-6, false});
  TensorMap weights = PatternWeights(network.Parameters(), variant);
  CHECK_EQ(WriteSafetensors(folder / "model-00001-of-00002.safetensors",
                            {{"shared.weight", weights.extract("shared.weight").mapped()}}),
           absl::OkStatus());
  CHECK_EQ(WriteSafetensors(folder / "model-00002-of-00002.safetensors", weights), absl::OkStatus());
  return folder;
}

Path TinyVae(const std::string& variant) {
  Path folder = NewFolder();
  Config config;
  CHECK_EQ(ParseText("vae {discrete {num_tokens: 9 codebook_dim: 4 hidden_dim: 6 num_layers: 1}} data {image_size: 8} "
                     "ema {enabled: false}",
                     "", config),
           absl::OkStatus());
  const std::unique_ptr<Vae> vae = MakeVae(config.vae()).value();
  Manifest manifest =
      WriteTensors(folder, "part.safetensors", AsPieces(PatternWeights(vae->Parameters(), variant, "weights/")))
          .value();
  *manifest.mutable_config() = config;
  CHECK_EQ(WriteManifest(folder, manifest), absl::OkStatus());
  return folder;
}

Path TinyTokenizer() {
  nlohmann::json model = {{"merges", nlohmann::json::array()}};
  for (int id = 1; const char letter : std::string_view("abcdefghijklmnopqrstuvwxyz0123456789"))
    model["vocab"][std::string(1, letter)] = id++;
  Path file = NewFolder() / "tokenizer.json";
  Put(file, nlohmann::json{{"model", model}}.dump());
  return file;
}

Path TinyClip(const std::string& variant) {
  Path folder = NewFolder();
  Put(folder / "open_clip_config.json",
      R"({"model_cfg": {"embed_dim": 8, "vision_cfg": {"image_size": 8, "patch_size": 4, "width": 8, "head_width": 8, "layers": 1},
      "text_cfg": {"width": 8, "heads": 1, "layers": 1, "context_length": 6}}})");
  ClipConfig config;
  CHECK_EQ(
      ParseText("embed_dim: 8 vision {width: 8 layers: 1 patch_size: 4} text {width: 8 layers: 1 context_length: 6}",
                "", config),
      absl::OkStatus());
  const Network network = BuildClip(ResolveClip(config, 8).value(), 8);
  CHECK_EQ(WriteSafetensors(folder / "open_clip_model.safetensors", PatternWeights(network.Parameters(), variant)),
           absl::OkStatus());
  return folder;
}

Finished Execute(const std::string& name, const Arguments& arguments, const Environment& variables) {
  return RunForked(Arguments{CommandPath(name)} + arguments, variables);
}

std::map<int, double> Metric(const Path& run, const std::string& name) {
  std::map<int, double> values;
  int last = 0;
  const std::string text = Contents(run / "metrics.jsonl");
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    const nlohmann::json object = nlohmann::json::parse(line);
    const int step = object.at("step");
    EXPECT_GT(step, std::exchange(last, step));
    if (object.contains(name)) values[step] = object[name].is_null() ? NAN : object[name].get<double>();
  }
  return values;
}

TensorMap SavedState(const Path& run) {
  CheckpointReader reader = CheckpointReader::Open(FindCheckpoint(run).value()).value();
  TensorMap state;
  for (const StoredTensor& tensor : reader.manifest().tensors()) {
    state[tensor.name()] = at::empty(std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end()));
  }
  CHECK_EQ(reader.ReadInto(state), absl::OkStatus());
  return state;
}

at::Tensor LoadNpy(const Path& path) {
  NpyArray array = ReadNpy(path).value();
  return at::from_blob(array.values.data(), array.shape).clone();
}

std::string SaveNpy(const Path& path, const at::Tensor& tensor) {
  Put(path,
      EncodeNpy(tensor.sizes().vec(), {tensor.contiguous().data_ptr<float>(), static_cast<size_t>(tensor.numel())}));
  return path;
}

void CopyRun(const Path& run, const Path& copy, int step) {
  std::filesystem::copy(run, copy, std::filesystem::copy_options::recursive);
  const std::vector<int64_t> saved_steps = CheckpointHistory(copy).Steps().value();
  CHECK(std::ranges::count(saved_steps, step) == 1) << run << " has no checkpoint of step " << step;
  for (const int64_t saved : saved_steps) {
    if (saved > step) CHECK_EQ(RemoveTree(copy / absl::StrCat("checkpoints/step_", saved)), absl::OkStatus());
  }
}

testing::AssertionResult SameBits(const TensorMap& actual, const TensorMap& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "other tensors";
  for (const auto& [name, tensor] : expected) {
    if (!at::equal(actual.at(name), tensor)) return testing::AssertionFailure() << name << " differs";
  }
  return testing::AssertionSuccess();
}

RunTest::RunTest(const std::string& family) : root(NewFolder()) {
  Config config;
  CHECK_EQ(ParseText(TinyConfig(data), "", config), absl::OkStatus());
  CHECK_EQ(ApplyOverrides(AsFamily(family), config), absl::OkStatus());
  Put(root / "tiny.textproto", PrintText(config));
}

Arguments RunTest::TrainCommand(const std::string& run, const Arguments& more) const {
  return Arguments{CommandPath("train"), "--config", root / "tiny.textproto", "--output_dir", root / run} + more;
}

Finished RunTest::Train(const std::string& run, const Arguments& more) const {
  return RunForked(TrainCommand(run, more));
}

}  // namespace dalle2
