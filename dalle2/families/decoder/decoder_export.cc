// DecoderFormat's export: a cascade as the config and the state_dict of one of DALLE2-pytorch's Decoders.

#include "dalle2/base/status.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/dalle2_pytorch_export.h"
#include "dalle2/families/decoder/decoder_format.h"
#include "dalle2/families/decoder/decoder_versions.h"

namespace dalle2 {
namespace {

using Stages = std::vector<Config>;

// The versions that brought these to Python's config, or that mended them.
constexpr Version kDdim = {0, 19, 1};
constexpr Version kDdimOfUpsamplers = {0, 23, 4};
constexpr Version kNearestUpsampleMended = {0, 23, 6};
constexpr Version kLowresNoise = {0, 25, 0};
constexpr Version kDdimOfXStart = {0, 25, 2};
constexpr Version kVarianceOfEachUnet = {1, 0, 3};

bool UsesDdim(const DecoderConfig& decoder) {
  const SamplerConfig& sampler = decoder.sampler();
  return sampler.solver() == SamplerConfig::ddim && sampler.has_steps() &&
         sampler.steps() < decoder.diffusion().timesteps();
}

bool HasSoundDdim(const Version& version, const DecoderConfig& decoder) {
  if (decoder.diffusion().prediction() == DiffusionConfig::x_start) return version >= kDdimOfXStart;
  return version >= (decoder.has_upsampler() ? kDdimOfUpsamplers : kDdim);
}

// The stage as that version would build it from the config that we write.
Config AsBuiltBy(const Version& version, const Config& ours) {
  Config config = ours;
  DecoderConfig& decoder = *config.mutable_decoder();
  UnetConfig& unet = *decoder.mutable_unet();
  SamplerConfig& sampler = *decoder.mutable_sampler();
  unet.clear_self_attn_scale();
  unet.clear_strided_downsample();
  unet.clear_lowres_to_last_layer();
  unet.clear_linear_attn_values();
  unet.clear_stable_norms();
  sampler.clear_ddim_previous_alphas();
  sampler.clear_ddim_unclipped_noise();
  // The config spells these out, so that version's defaults do not count.
  unet.set_transposed_upsample(unet.transposed_upsample() && version < kPixelShuffle);
  sampler.set_ddim_eta(sampler.ddim_eta());
  sampler.set_dynamic_thresholding_percentile(sampler.dynamic_thresholding_percentile());
  if (decoder.has_upsampler()) {
    decoder.mutable_upsampler()->clear_cubic();
    decoder.mutable_upsampler()->clear_clip_cubic();
    decoder.mutable_upsampler()->set_blur_prob(decoder.upsampler().blur_prob());
  }
  std::vector<std::string> notes;
  AdaptDecoder(version, config, notes);
  const UnetConfig& adapted = config.decoder().unet();
  if (!adapted.has_self_attn_scale()) {
    const double scale = adapted.cosine_sim_self_attn() ? 16 : 1.0 / adapted.attn_dim_head();
    config.mutable_decoder()->mutable_unet()->set_self_attn_scale(scale);
  }
  if (!UsesDdim(ours.decoder())) *config.mutable_decoder()->mutable_sampler() = ours.decoder().sampler();
  return config;
}

Misfit MisfitOf(const Stages& stages, const Version& version) {
  Misfit misfit;
  for (const Config& config : stages) {
    const DecoderConfig& decoder = config.decoder();
    AddDifferences(config, AsBuiltBy(version, config), misfit);
    if (decoder.has_upsampler() && decoder.diffusion().learned_variance() && version < kVarianceOfEachUnet)
      misfit.in_network.emplace_back("an upsampler's learned variance");
    if (!decoder.unet().pixel_shuffle_upsample() && version >= kPixelShuffle && version < kNearestUpsampleMended)
      misfit.in_network.emplace_back("upsampling by nearest neighbour");
    if (UsesDdim(decoder) && !HasSoundDdim(version, decoder))
      misfit.in_settings.emplace_back("having no sound DDIM for a stage, which its config samples by DDPM");
  }
  return misfit;
}

template <typename Number>
Json NumberOrRange(const google::protobuf::RepeatedField<Number>& values) {
  return values.size() == 1 ? Json(values[0]) : Json(std::vector<Number>(values.begin(), values.end()));
}

// Python's Decoder sets the channels and the conditioning of its U-Nets itself.
Json UnetSection(const UnetConfig& unet, const Version& version) {
  Json section =
      FieldsAsJson(unet, {"channels_out", "lowres_cond", "lowres_noise_cond", "self_attn_scale", "strided_downsample",
                          "transposed_upsample", "lowres_to_last_layer", "linear_attn_values", "stable_norms"});
  if (unet.image_embed_dim() == 0) section.erase("image_embed_dim");
  if (version < kPixelShuffle) section["nearest_upsample"] = !unet.transposed_upsample();
  return section;
}

// The arguments of Python's Decoder that have a value for each stage.
Json OwnArguments(const Config& config, const Version& version) {
  const DecoderConfig& decoder = config.decoder();
  const DiffusionConfig& diffusion = decoder.diffusion();
  const bool noises = decoder.unet().lowres_noise_cond();
  // Python insists on blur or noise for each upsampler. A blur_prob of 0 then turns the blur off.
  const bool blurs = decoder.has_upsampler() && (decoder.upsampler().blur_prob() > 0 || !noises);
  const bool skips_steps = decoder.sampler().has_steps() && HasSoundDdim(version, decoder);
  const UpsamplerConfig& upsampler = decoder.upsampler();
  return {{"unets", UnetSection(decoder.unet(), version)},
          {"image_sizes", config.data().image_size()},
          {"beta_schedule", DiffusionConfig::Schedule_Name(diffusion.beta_schedule())},
          {"predict_x_start", diffusion.prediction() == DiffusionConfig::x_start},
          {"predict_v", diffusion.prediction() == DiffusionConfig::v},
          {"learned_variance", diffusion.learned_variance()},
          {"p2_loss_weight_gamma", diffusion.p2_loss_weight_gamma()},
          {"sample_timesteps", skips_steps ? decoder.sampler().steps() : diffusion.timesteps()},
          {"random_crop_sizes", upsampler.has_crop_size() ? Json(upsampler.crop_size()) : Json()},
          {"use_noise_for_lowres_cond", noises},
          {"use_blur_for_lowres_cond", blurs}};
}

// Those that have one value for all stages, and that the weights depend on.
Json SharedArguments(const DecoderConfig& decoder) {
  const DiffusionConfig& diffusion = decoder.diffusion();
  Json arguments = {{"channels", decoder.unet().channels()}, {"timesteps", diffusion.timesteps()}};
  if (diffusion.learned_variance())
    arguments["learned_variance_constrain_frac"] = diffusion.learned_variance_constrain_frac();
  return arguments;
}

// Those that have one value for all stages, and are settings of training or of sampling. A stage has only those that
// affect it.
Json SharedSettings(const DecoderConfig& decoder) {
  const DiffusionConfig& diffusion = decoder.diffusion();
  const SamplerConfig& sampler = decoder.sampler();
  const UpsamplerConfig& upsampler = decoder.upsampler();
  Json settings = {{"loss_type", DiffusionConfig::Loss_Name(diffusion.loss_type())},
                   {"use_dynamic_thres", sampler.dynamic_thresholding()}};
  if (sampler.dynamic_thresholding()) settings["dynamic_thres_percentile"] = sampler.dynamic_thresholding_percentile();
  if (sampler.has_steps()) settings["ddim_sampling_eta"] = sampler.ddim_eta();
  if (diffusion.learned_variance()) settings["vb_loss_weight"] = diffusion.vb_loss_weight();
  if (diffusion.p2_loss_weight_gamma() > 0) settings["p2_loss_weight_k"] = diffusion.p2_loss_weight_k();
  if (decoder.unet().image_embed_dim() > 0) settings["image_cond_drop_prob"] = decoder.image_cond_drop_prob();
  if (decoder.unet().cond_on_text_encodings()) settings["text_cond_drop_prob"] = decoder.text_cond_drop_prob();
  if (!decoder.has_upsampler()) return settings;
  settings["lowres_downsample_first"] = upsampler.downsample_first();
  if (decoder.unet().lowres_noise_cond()) settings["lowres_noise_sample_level"] = upsampler.sample_noise_level();
  if (upsampler.blur_prob() > 0 || !decoder.unet().lowres_noise_cond()) settings["blur_prob"] = upsampler.blur_prob();
  if (!upsampler.blur_sigma().empty()) settings["blur_sigma"] = NumberOrRange(upsampler.blur_sigma());
  if (!upsampler.blur_kernel_size().empty()) settings["blur_kernel_size"] = NumberOrRange(upsampler.blur_kernel_size());
  return settings;
}

bool IsUnconditional(const Stages& stages) { return stages[0].decoder().unet().image_embed_dim() == 0; }

Json DecoderSection(const Stages& stages, const Version& version, ExportPlan& plan) {
  std::vector<Json> own;
  std::vector<Json> arguments;
  std::vector<Json> settings;
  for (const Config& config : stages) {
    own.push_back(OwnArguments(config, version));
    arguments.push_back(SharedArguments(config.decoder()));
    settings.push_back(SharedSettings(config.decoder()));
  }
  Json section = ListsByKey(own);
  section.update(FirstByKey(arguments, plan.obstacles));
  section.update(FirstByKey(settings, plan.warnings));
  section["unconditional"] = IsUnconditional(stages);
  if (stages.size() == 1) {
    for (const char* key : {"random_crop_sizes", "use_noise_for_lowres_cond", "use_blur_for_lowres_cond"})
      section.erase(key);
  }
  if (version < kVarianceOfEachUnet) section["learned_variance"] = stages[0].decoder().diffusion().learned_variance();
  RemoveIfNewer("blur_prob", kBlurProb, 1, section, plan);
  // MisfitOf has seen to it that the model needs none of these.
  for (const auto& [key, since] : {std::pair{"sample_timesteps", kDdim},
                                   {"ddim_sampling_eta", kDdim},
                                   {"use_noise_for_lowres_cond", kLowresNoise},
                                   {"use_blur_for_lowres_cond", kLowresNoise},
                                   {"predict_v", kPredictV}})
    RemoveIfNewer(key, since, nullptr, section, plan);
  return section;
}

void FindObstacles(const Stages& stages, size_t stage, ExportPlan& plan) {
  const DecoderConfig& decoder = stages[stage].decoder();
  const UnetConfig& unet = decoder.unet();
  const auto refuse_if = [&](bool holds, std::string_view why) {
    if (holds) plan.obstacles.push_back(absl::StrCat("U-Net ", stage + 1, " ", why));
  };
  refuse_if(decoder.has_latent(), "has decoder.latent, and Python has another kind of VAE for latents.");
  refuse_if(stage > 0 && unet.image_embed_dim() > 0,
            "has decoder.unet.image_embed_dim, and Python gives image embeddings to the first U-Net only.");
  refuse_if(IsUnconditional(stages) && unet.cond_on_text_encodings(),
            "reads text, and Python gives text only to a cascade whose first U-Net has decoder.unet.image_embed_dim.");
  refuse_if(unet.init_dim() != unet.dim(), "has a decoder.unet.init_dim other than its dim, on which Python fails.");
  refuse_if(!unet.memory_efficient() && unet.dim_mults(0) != 1,
            "has decoder.unet.dim_mults that do not start with 1, which Python takes only with memory_efficient.");
}

void FindConventions(const DecoderConfig& decoder, size_t stage, ExportPlan& plan) {
  const UnetConfig& unet = decoder.unet();
  const UpsamplerConfig& upsampler = decoder.upsampler();
  const auto warn_if = [&](bool holds, std::string_view what) {
    if (holds) plan.warnings.push_back(absl::StrCat("U-Net ", stage + 1, " ", what));
  };
  warn_if(decoder.normalize_image_embeds() && unet.image_embed_dim() > 0,
          "expects image embeddings of unit length, and Python will not scale them.");
  warn_if(unet.image_embed_dim() == unet.cond_dim(),
          "has an image_embed_dim equal to its cond_dim. Python gets that right only for one image at a time.");
  warn_if(decoder.sampler().solver() == SamplerConfig::dpm_solver, "samples with dpm_solver, which Python lacks.");
  warn_if(upsampler.blur_sigma_size() > 1 || upsampler.blur_kernel_size_size() > 1,
          "has a range of blurs. To train on in Python, turn the config's lists for the blur into tuples.");
}

}  // namespace

absl::StatusOr<ExportPlan> DecoderFormat::PlanExport(const PlanRequest& request) const {
  ExportPlan plan = {.package = "dalle2-pytorch"};
  const Version version = ChooseVersion(std::bind_front(MisfitOf, request.stages), plan);
  for (size_t stage = 0; stage < request.stages.size(); ++stage) {
    FindObstacles(request.stages, stage, plan);
    AddMissingRecipes(absl::StrCat("U-Net ", stage + 1, "'s decoder.diffusion"),
                      request.stages[stage].decoder().diffusion(), plan);
    FindConventions(request.stages[stage].decoder(), stage, plan);
  }
  Json section = DecoderSection(request.stages, version, plan);
  if (request.clip) section["clip"] = ClipSection(*request.clip, plan);
  if (request.clip && IsUnconditional(request.stages))
    plan.obstacles.emplace_back("Python's unconditional decoder holds no CLIP. Leave --with_clip out.");
  plan.config = {{"decoder", section}};
  return plan;
}

absl::StatusOr<TensorMap> DecoderFormat::Export(const ExportRequest& request) const {
  const DecoderConfig& decoder = request.layout.config.decoder();
  const PythonNames names = DecoderNames(request.version, request.layout, request.stage);
  TensorMap state = StateDictAs(names, request.weights);
  AddSchedule(names.schedule, decoder.diffusion(), request.layout.alpha_bar, state);
  if (decoder.unet().lowres_noise_cond()) {
    const at::Tensor alpha_bar = (1 - at::linspace(1e-4, 0.02, 1000, at::kDouble)).cumprod(0);
    AddSchedule(absl::StrCat("lowres_conds.", request.stage, ".noise_scheduler."), {},
                {alpha_bar.data_ptr<double>(), alpha_bar.data_ptr<double>() + 1000}, state);
  }
  return state;
}

}  // namespace dalle2
