#include "absl/strings/match.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/cli/stop_signals.h"
#include "dalle2/distributed/platform/local_ranks.h"
#include "dalle2/encoders/embedding.h"
#include "dalle2/recipes/load_config.h"
#include "gflags/gflags.h"

DEFINE_string(config, "", "A training config, for its data and encoder sections.");
DEFINE_string(stage, "", "The stage of a recipe to take them from.");
DEFINE_string(out, "", "The folder for the embeddings.");
DEFINE_string(encoder, "", "clip, t5 or vae: the one of the encoder section to run. Default: the first that it names.");
DEFINE_string(
    layout, "",
    "rows: clip-retrieval's folders, for a prior. ordered: a file for each tar. Default: rows, but for T5 on tars.");
DEFINE_bool(text_encodings, false, "ordered: store each token's encoding in place of the caption's embedding.");
DEFINE_int32(batch_size, 64, "Samples that the encoder takes at once.");
DEFINE_int32(nproc, 1, "Ranks to start on this node.");
#include "dalle2/data/collection.h"
#include "dalle2/families/registry.h"

namespace dalle2 {
namespace {

constexpr std::string_view kHelp =
    R"(Stores CLIP's embeddings, T5's encodings or a VAE's tokens or latents of a data set, on any number of ranks.
The same command again resumes, redoes what has changed in the data, and adds what is new.

Usage:    dalle2 embed --out=DIR [--layout=rows|ordered] [--config=FILE] [flags] [key=value ...]
Example:  dalle2 embed --out=embeddings --nproc=8 data.url=shards encoder.clip=ViT-L/14 train.precision=amp
)";

absl::StatusOr<EncoderConfig> ChosenEncoder(const Config& config) {
  EncoderConfig encoder = config.encoder();
  bool chosen = false;
  for (const auto& [key, name] :
       {std::pair{"clip", encoder.mutable_clip()}, {"t5", encoder.mutable_t5()}, {"vae", encoder.mutable_vae()}}) {
    // The CLIP of a model that reads image tokens only ranks what the model generates.
    const bool by_default = !MakeFamily(config)->Inputs().sample.embed_is_tokens || name == &encoder.vae();
    const bool wanted = FLAGS_encoder.empty() ? by_default : FLAGS_encoder == key;
    if (chosen || !wanted) name->clear();
    chosen = chosen || !name->empty();
  }
  if (chosen) return encoder;
  return BadInput("embed needs a CLIP, a T5 or a VAE", FLAGS_encoder.empty() ? "" : ", the one that --encoder says",
                  ". Give one, as in encoder.clip=ViT-L/14.");
}

absl::StatusOr<int> RunEmbed(const std::vector<std::string>& overrides, char** argv) {
  if (FLAGS_out.empty()) return BadInput("embed needs --out. See --help.");
  if (absl::StrContains(FLAGS_out, "://"))
    return BadInput("--out must be a folder that all ranks see. Copy it elsewhere afterwards.");
  if (!FLAGS_layout.empty() && FLAGS_layout != "rows" && FLAGS_layout != "ordered")
    return BadInput("--layout must be rows or ordered.");
  if (FLAGS_text_encodings && FLAGS_layout != "ordered") return BadInput("--text_encodings needs --layout=ordered.");
  if (FLAGS_nproc < 1 || FLAGS_batch_size < 1) return BadInput("--nproc and --batch_size must be at least 1.");
  ASSIGN_OR_RETURN(const World world, WorldFromEnvironment(CurrentEnvironment()));
  ASSIGN_OR_RETURN(Config config, LoadOneConfig(FLAGS_config, FLAGS_stage, overrides));
  ASSIGN_OR_RETURN(const EncoderConfig encoder, ChosenEncoder(config));
  const bool t5 = !encoder.t5().empty();
  if (FLAGS_text_encodings && !encoder.vae().empty()) return BadInput("a VAE has no --text_encodings. Leave that out.");
  if (FLAGS_nproc > 1 && !IsLocalRank()) return RunLocalRanks(FLAGS_nproc, argv, StopRequested());
  // A training config names the embeddings that are about to be made.
  ForgetStoredEmbeddings(*config.mutable_data());
  ASSIGN_OR_RETURN(const Job job, JoinJob(world, config));
  // A shuffle window holds its samples' ordered encodings, and the windows of buckets are too long for that.
  const bool t5_by_default = t5 && FLAGS_layout.empty() && !config.data().has_buckets();
  const EmbedRequest request = {.encoder = encoder,
                                .folder = FLAGS_out,
                                .ordered = t5_by_default || FLAGS_layout == "ordered",
                                .text_encodings = FLAGS_text_encodings,
                                .batch_size = FLAGS_batch_size,
                                .stop_requested = [] { return StopRequested().load(); },
                                .ordered_only_for_tars = t5_by_default};
  ASSIGN_OR_RETURN(const bool done, Embed(config, request, job));
  LOG(INFO) << (done ? "This rank's shards are done." : "Stopped by a signal. The same command resumes.");
  return done ? kExitDone : kExitRunAgain;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::CatchStopSignals();
  const auto run = [argv](const std::vector<std::string>& overrides) { return dalle2::RunEmbed(overrides, argv); };
  dalle2::RunCommand({"embed", dalle2::kHelp, __FILE__, run}, argc, argv);
}
