#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/sampling/generate.h"
#include "dalle2/sampling/image_output.h"
#include "dalle2/sampling/image_size.h"
#include "dalle2/sampling/sampler_settings.h"
#include "dalle2/text/encoding.h"
#include "gflags/gflags.h"

DEFINE_string(checkpoint, "", "A recipe's folder, or A,B,...: runs' folders, for their newest, or checkpoints/step_N.");
DEFINE_string(out, "",
              "A folder for N.png, a .png, or a .npy of [images, channels, height, width]. Default: a new .png.");
DEFINE_string(prompt, "", "The text to generate images of. Give it again for more prompts.");
DEFINE_string(negative_prompt, "", "A text that guidance moves away from. Give it once, or once for each prompt.");
DEFINE_string(prompts, "", "A text file with a prompt on each line.");
DEFINE_string(image, "", "An image to generate variations of, or with --strength to start from.");
DEFINE_string(strength, "",
              "Start from --image, --inpaint or --upsample, and take this share of the steps. Less keeps more of it.");
DEFINE_string(size, "", "The images' WIDTHxHEIGHT in pixels. Default: the size that the last stage was trained on.");
DEFINE_string(upsample, "", "An image for the upsamplers to enlarge.");
DEFINE_string(inpaint, "", "An image to inpaint. It needs --mask.");
DEFINE_string(mask, "", "An image that is white where --inpaint is to be repainted, and black elsewhere.");
DEFINE_string(prime, "", "DALL-E 1: an image whose top part is kept and continued.");
DEFINE_string(top_k, "", "DALL-E 1: how many of the likeliest tokens to choose among, or below 1 the share to drop.");
DEFINE_string(temperature, "", "DALL-E 1: the softmax temperature. Default: the config's.");
DEFINE_int32(inpaint_repeats, 5, "Passes over each step of inpainting. More blend better.");
DEFINE_int32(count, 1, "Images for each prompt or row.");
DEFINE_int32(batch_size, 16, "Images that are generated at once.");
DEFINE_uint64(seed, 0, "Image N depends on the seed and on N only.");
DEFINE_string(steps, "", "Denoising steps: one number, or one for each decoder stage. Default: the configs'.");
DEFINE_string(cond_scale, "", "Guidance, where 1 is none: one number, or one for each decoder stage.");
DEFINE_string(prior_steps, "", "The prior's steps. Default: its config's.");
DEFINE_string(prior_cond_scale, "", "The prior's guidance. Default: its config's.");
DEFINE_string(
    best_of, "",
    "The prior's or DALL-E 1's candidates, of which the nearest to the prompt is taken. Default: the config's.");
DEFINE_bool(no_ema, false, "Use the live weights instead of their moving average.");
DEFINE_string(image_embeds, "", "A .npy of [rows, image_embed_dim], in place of the prior.");
DEFINE_string(text_embeds, "", "A .npy of [rows, dim] for the prior, in place of prompts.");
DEFINE_string(text_encodings, "", "A .npy of [rows, tokens, dim], in place of prompts.");
DEFINE_string(init_noise, "", "A .npy with the first stage's noise for each image, in place of the seed's.");

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kHelp = R"(Generates images with the stages of DALL-E 2, DALL-E 1 or Imagen.

Usage:    dalle2 sample --checkpoint=DIR[,DIR...] --prompt=TEXT [--out=PATH] [flags] [key=value ...]
Example:  dalle2 sample --checkpoint=runs/demo_dalle2 --prompt="a large red circle" --count=8 --out=grid.png

key=value sets a model's sampler.*, upsampler.sample_noise_level or elucidated sampling, or else encoder.*,
train.device, train.precision, train.kernels or train.threads. A prior alone writes its embeddings to a .npy.
)";

// Whether --best_of is for the first image stage, and not for the prior.
bool RanksImages(const Cascade& cascade) {
  return !cascade.decoders.empty() && cascade.decoders[0].traits().clip_candidates > 0;
}

template <typename T>
absl::StatusOr<std::vector<T>> Numbers(std::string_view flag, std::string_view list,
                                       bool (*parse)(std::string_view, T*)) {
  std::vector<T> numbers;
  for (const std::string_view word : absl::StrSplit(list, ',', absl::SkipEmpty())) {
    if (!parse(word, &numbers.emplace_back()))
      return BadInput(flag, " takes numbers with commas between them, not '", list, "'.");
  }
  return numbers;
}

bool IsForSampling(std::string_view key) { return KeyHasOption(key, *Config::descriptor(), "for_sample"); }

absl::Status NotForSampling(std::string_view text, Cascade& cascade) {
  std::vector<const google::protobuf::Message*> configs;
  for (const Cascade::Stage* stage : cascade.stages()) configs.push_back(&stage->config);
  const std::string_view key = text.substr(0, text.find('='));
  const std::string hint = key == text || configs.empty() ? "" : SuggestKey(key, configs, IsForSampling);
  return BadInput("'", text, "' has no meaning for sampling.",
                  hint.empty() ? " Put quotes around a prompt. See --help." : hint);
}

// Applies the overrides of samplers to the cascade, and the others to `own`.
absl::Status Override(Strings overrides, Cascade& cascade, Config& own) {
  const std::string best_of =
      (RanksImages(cascade) ? cascade.decoders[0].family()->name() : "prior") + ".sampler.best_of";
  double top_k = 0;
  const bool is_share = absl::SimpleAtod(FLAGS_top_k, &top_k) && top_k < 1;
  for (const auto& [key, value] : {std::pair{"prior.sampler.steps", FLAGS_prior_steps},
                                   {"prior.sampler.cond_scale", FLAGS_prior_cond_scale},
                                   {best_of.c_str(), FLAGS_best_of},
                                   {is_share ? "dalle.sampler.filter_thres" : "dalle.sampler.top_k", FLAGS_top_k},
                                   {"dalle.sampler.temperature", FLAGS_temperature}}) {
    if (!value.empty()) overrides.push_back(absl::StrCat(key, "=", value));
  }
  Strings of_stages;
  for (const std::string& text : overrides) {
    if (!IsForSampling(text)) return NotForSampling(text, cascade);
    const auto* section = Config::descriptor()->FindFieldByName(text.substr(0, text.find_first_of(".=")));
    const bool is_of_a_model = section->containing_oneof() != nullptr;
    if (is_of_a_model) {
      of_stages.push_back(text);
    } else {
      RETURN_IF_ERROR(ApplyOverrides({text}, own));
    }
  }
  RETURN_IF_ERROR(OverrideSampling(of_stages, cascade));
  return CheckBounds(own);
}

Strings TextsOf(const std::string& flag) {
  Strings texts;
  for (const std::string& value : FlagValues(flag)) {
    const DecodedText decoded = DecodeText(value);
    LOG_IF(WARNING, decoded.errors > 0) << "--" << flag << " has bytes that are not UTF-8. Use a UTF-8 terminal.";
    texts.push_back(decoded.text);
  }
  return texts;
}

absl::StatusOr<Strings> Prompts() {
  if (FLAGS_prompts.empty()) return TextsOf("prompt");
  if (!FLAGS_prompt.empty()) return BadInput("give --prompt or --prompts, and not both.");
  const absl::StatusOr<std::string> bytes = ReadFile(FLAGS_prompts);
  RETURN_IF_ERROR(At("--prompts", bytes.status()));
  const DecodedText decoded = DecodeText(*bytes);
  if (absl::StrContains(decoded.text, '\0'))
    return BadInput("--prompts: ", FLAGS_prompts, " is not UTF-8. Save it as UTF-8.");
  LOG_IF(WARNING, decoded.errors > 0) << FLAGS_prompts << " has bytes that are not UTF-8. Save it as UTF-8.";
  const std::vector<std::string_view> lines = SplitLines(decoded.text);
  if (lines.empty()) return BadInput("--prompts: ", FLAGS_prompts, " is empty. Write a prompt on each line.");
  return Strings(lines.begin(), lines.end());
}

absl::StatusOr<std::optional<ImageSize>> Size() {
  if (FLAGS_size.empty()) return std::nullopt;
  const absl::StatusOr<ImageSize> size = ParseImageSize(FLAGS_size);
  RETURN_IF_ERROR(At("--size", size.status()));
  return *size;
}

// After the first prompt, and never that of a file that exists.
Path NewFileName() {
  const Strings prompts = FlagValues("prompt");
  std::string words = prompts.empty() ? "" : prompts[0].substr(0, 60);
  std::ranges::replace_if(words, [](char c) { return !absl::ascii_isalnum(c); }, ' ');
  std::string stem = absl::StrJoin(absl::StrSplit(words, ' ', absl::SkipEmpty()), "_");
  if (stem.empty()) stem = "sample";
  Path path = stem + ".png";
  for (int number = 2; Exists(path); ++number) path = absl::StrCat(stem, "_", number, ".png");
  return path;
}

absl::StatusOr<int> RunSample(const Strings& overrides) {
  if (FLAGS_checkpoint.empty()) return BadInput("sample needs --checkpoint. See --help.");
  if (std::min({FLAGS_count, FLAGS_batch_size, FLAGS_inpaint_repeats}) < 1)
    return BadInput("--count, --batch_size and --inpaint_repeats must be at least 1.");
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(FLAGS_checkpoint));
  Config own;
  RETURN_IF_ERROR(Override(overrides, cascade, own));
  ASSIGN_OR_RETURN(const Strings prompts, Prompts());
  ASSIGN_OR_RETURN(const std::vector<double> strengths,
                   Numbers<double>("--strength", FLAGS_strength, absl::SimpleAtod));
  if (strengths.empty() && !FLAGS_strength.empty()) return BadInput("--strength has no number. Give one, such as 0.6.");
  ASSIGN_OR_RETURN(const std::optional<ImageSize> size, Size());
  const GenerationRequest request = {.prompts = prompts,
                                     .negative_prompts = TextsOf("negative_prompt"),
                                     .variations_of = FLAGS_image,
                                     .upsample = FLAGS_upsample,
                                     .prime = FLAGS_prime,
                                     .inpaint = FLAGS_inpaint,
                                     .mask = FLAGS_mask,
                                     .image_embeds = FLAGS_image_embeds,
                                     .text_embeds = FLAGS_text_embeds,
                                     .text_encodings = FLAGS_text_encodings,
                                     .init_noise = FLAGS_init_noise,
                                     .strengths = strengths,
                                     .size = size,
                                     .count = FLAGS_count,
                                     .batch_size = FLAGS_batch_size,
                                     .inpaint_repeats = FLAGS_inpaint_repeats,
                                     .seed = FLAGS_seed,
                                     .averaged = !FLAGS_no_ema,
                                     .encoder = own.encoder()};
  ASSIGN_OR_RETURN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
  const bool has_prior_flags = !FLAGS_prior_steps.empty() || !FLAGS_prior_cond_scale.empty() ||
                               (!FLAGS_best_of.empty() && !RanksImages(cascade));
  if (!cascade.prior && !inputs.negative_prior && has_prior_flags)
    return BadInput("the prior does not run for these inputs. Leave its flags out.");
  ASSIGN_OR_RETURN(const std::vector<int> steps, Numbers<int>("--steps", FLAGS_steps, absl::SimpleAtoi));
  ASSIGN_OR_RETURN(const std::vector<double> scales,
                   Numbers<double>("--cond_scale", FLAGS_cond_scale, absl::SimpleAtod));
  RETURN_IF_ERROR(SetDecoderSamplers(steps, scales, cascade));

  const Path out = FLAGS_out.empty() ? NewFileName() : Path(FLAGS_out);
  absl::StatusOr<ImageOutput> output = ImageOutput::Open(out, request);
  RETURN_IF_ERROR(At("--out", output.status()));
  if (cascade.decoders.empty() && !output->is_array())
    return BadInput("--checkpoint has no decoder. Add one, or give --out=FILE.npy for the prior's embeddings.");
  ASSIGN_OR_RETURN(const Job job, JoinJob(World(), own));
  RETURN_IF_ERROR(Generate(cascade, request, inputs, job,
                           [&](int64_t first, const at::Tensor& results) { return output->Add(first, results); }));
  RETURN_IF_ERROR(output->Finish());
  LOG(INFO) << "Wrote " << out.string() << ".";
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"sample", dalle2::kHelp, __FILE__, dalle2::RunSample, {"prompt", "negative_prompt"}}, argc, argv);
}
