#include <unistd.h>

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/cli/command.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/npy.h"
#include "dalle2/tasks/decoder_task.h"
#include "dalle2/tracking/pictures.h"
#include "gflags/gflags.h"

DEFINE_string(checkpoint, "", "A run's folder, for its newest checkpoint, or one checkpoints/step_N.");
DEFINE_string(out, "",
              "A folder for N.png, a .png for a grid, or a .npy for [pictures, channels, size, size] in 0..1.");
DEFINE_string(image_embeds, "", "A .npy of [rows, image_embed_dim].");
DEFINE_string(text_encodings, "", "A .npy of [rows, tokens, text_embed_dim], if the decoder reads text.");
DEFINE_string(init_noise, "", "A .npy of [pictures, channels, size, size] to start from, instead of the seed's noise.");
DEFINE_int32(count, 1, "Pictures for each row.");
DEFINE_int32(batch_size, 16, "Pictures that are drawn at once.");
DEFINE_uint64(seed, 0, "Picture N depends on the seed and on N only.");
DEFINE_int32(steps, 0, "Denoising steps. Default: the config's.");
DEFINE_double(cond_scale, 0, "Guidance, where 1 is none. Default: the config's.");
DEFINE_bool(no_ema, false, "Use the live weights instead of their moving average.");

namespace dalle2 {
namespace {

constexpr std::string_view kHelp = R"(Draws pictures with a trained decoder.

Usage:    dalle2 sample --checkpoint=DIR --image_embeds=E.npy --out=PATH [flags] [key=value ...]
Example:  dalle2 sample --checkpoint=runs/demo_dalle2 --image_embeds=runs/demo_dalle2/data/kinds.npy --out=grid.png

key=value sets decoder.sampler.*, train.device, train.precision or train.threads.
)";

absl::StatusOr<Config> SamplingConfig(Config config, const std::vector<std::string>& overrides) {
  // Those were the training job's.
  config.clear_train();
  config.clear_parallel();
  for (const std::string& text : overrides) {
    const auto allowed = [&](const char* start) { return text.starts_with(start); };
    if (!std::ranges::any_of(std::array{"decoder.sampler.", "train.device=", "train.precision=", "train.threads="},
                             allowed)) {
      return BadInput("'", text, "' has no meaning for sampling. See --help.");
    }
  }
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  if (FlagIsSet("steps")) config.mutable_decoder()->mutable_sampler()->set_steps(FLAGS_steps);
  if (FlagIsSet("cond_scale")) config.mutable_decoder()->mutable_sampler()->set_cond_scale(FLAGS_cond_scale);
  RETURN_IF_ERROR(CheckBounds(config));
  return config;
}

// Finds a wrong --out before the drawing, and not after it.
absl::Status CheckOutput(const Path& out, const std::string& extension) {
  const bool one_file = extension == ".png" || extension == ".npy";
  if (extension == ".jpg" || extension == ".jpeg" || extension == ".webp")
    return BadInput("pictures are written as .png.");
  if (one_file && IsFolder(out)) return BadInput(out.string(), " is a folder. Give another name.");
  const Path folder = one_file ? out.parent_path() : out;
  RETURN_IF_ERROR(MakeFolders(folder));
  return access(folder.empty() ? "." : folder.c_str(), W_OK) == 0 ? absl::OkStatus()
                                                                  : FileError("write to", folder, errno);
}

absl::StatusOr<int> RunSample(const std::vector<std::string>& overrides) {
  if (FLAGS_checkpoint.empty() || FLAGS_out.empty())
    return BadInput("sample needs --checkpoint and --out. See --help.");
  if (FLAGS_count < 1 || FLAGS_batch_size < 1) return BadInput("--count and --batch_size must be at least 1.");
  ASSIGN_OR_RETURN(const Path folder, FindCheckpoint(FLAGS_checkpoint));
  ASSIGN_OR_RETURN(CheckpointReader checkpoint, CheckpointReader::Open(folder));
  ASSIGN_OR_RETURN(const Config config, SamplingConfig(checkpoint.manifest().config(), overrides));
  const Path out = FLAGS_out;
  const std::string extension = absl::AsciiStrToLower(out.extension().string());
  RETURN_IF_ERROR(At("--out", CheckOutput(out, extension)));
  ASSIGN_OR_RETURN(const Job job, JoinJob(World(), config));

  Tensors kept;
  const auto sink = [&](int64_t first, const at::Tensor& pictures) -> absl::Status {
    if (!pictures.isfinite().all().item<bool>())
      return Failure("the pictures are not finite. Try a lower --cond_scale, or fp32.");
    if (extension == ".png" || extension == ".npy") {
      kept.push_back(pictures);
      return absl::OkStatus();
    }
    for (int64_t i = 0; i < pictures.size(0); ++i)
      RETURN_IF_ERROR(WritePicture(out / absl::StrFormat("%05d.png", first + i), pictures[i]));
    return absl::OkStatus();
  };
  const DrawRequest request = {FLAGS_image_embeds, FLAGS_text_encodings, FLAGS_init_noise, FLAGS_count,
                               FLAGS_batch_size,   FLAGS_seed,           !FLAGS_no_ema};
  RETURN_IF_ERROR(DrawWithDecoder(config, checkpoint, request, job, sink));
  if (!kept.empty()) {
    const at::Tensor all = at::cat(kept).contiguous();
    // A row for each condition, where that makes a readable grid.
    const int64_t usual = std::max<int64_t>(8, std::llround(std::sqrt(all.size(0))));
    const int64_t columns = FLAGS_count >= 4 && FLAGS_count <= 32 ? FLAGS_count : std::min(all.size(0), usual);
    RETURN_IF_ERROR(extension == ".npy"
                        ? WriteFileAtomically(out, EncodeNpy(all.sizes().vec(),
                                                             {all.data_ptr<float>(), static_cast<size_t>(all.numel())}))
                        : WritePicture(out, all.size(0) == 1 ? all[0] : MakeGrid(all, columns)));
  }
  LOG(INFO) << "Wrote " << out.string() << ".";
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"sample", dalle2::kHelp, __FILE__, dalle2::RunSample}, argc, argv);
}
