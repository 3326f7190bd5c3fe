#include <iostream>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/cli/command.h"
#include "dalle2/cli/load_config.h"
#include "dalle2/compat/decoder_weights.h"
#include "dalle2/config/fields.h"
#include "dalle2/tasks/decoder_task.h"
#include "dalle2/tasks/task_factory.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/snapshots.h"
#include "dalle2/training/stepper.h"
#include "gflags/gflags.h"

DEFINE_string(from, "", "import: a .pth of DALLE2-pytorch. It is read as data, and nothing in it is executed.");
DEFINE_string(config, "", "import, config: the JSON config, or one of ours.");
DEFINE_string(checkpoint, "", "export: a run's folder, or one checkpoints/step_N.");
DEFINE_string(out, "", "import: a new run's folder. export: a .safetensors file.");
DEFINE_bool(no_ema, false, "export: the live weights instead of their moving average.");

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kHelp = R"(Moves a decoder's weights and config between DALLE2-pytorch and dalle2.

Usage:    dalle2 convert import --from=FILE.pth --config=FILE.json --out=DIR [key=value ...]
          dalle2 convert export --checkpoint=DIR --out=FILE.safetensors [--no_ema]
          dalle2 convert config --config=FILE.json [key=value ...]
Example:  dalle2 convert import --from=latest.pth --config=decoder.json --out=runs/a
)";

absl::Status CheckFlags(std::string_view action, const Strings& needed, const Strings& optional = {}) {
  for (const std::string flag : {"from", "config", "checkpoint", "out", "no_ema"}) {
    const bool is_needed = std::ranges::count(needed, flag) > 0;
    if (is_needed == FlagIsSet(flag.c_str()) || std::ranges::count(optional, flag) > 0) continue;
    return BadInput("convert ", action, is_needed ? " needs --" : " takes no --", flag, ". See --help.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Config> UsersConfig(const Strings& overrides) {
  Strings notes;
  ASSIGN_OR_RETURN(Config config, LoadConfig(FLAGS_config, overrides, notes));
  for (const std::string& note : notes) LOG(WARNING) << note;
  RETURN_IF_ERROR(MakeTask(config, at::kCPU).status());
  return config;
}

absl::Status PrintConfig(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("config", {"config"}));
  ASSIGN_OR_RETURN(const Config config, UsersConfig(overrides));
  std::cout << PrintText(config);
  return absl::OkStatus();
}

absl::Status Import(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("import", {"from", "config", "out"}));
  ASSIGN_OR_RETURN(const Config config, UsersConfig(overrides));
  ASSIGN_OR_RETURN(const DecoderLayout layout, LayOutDecoder(config));
  ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(FLAGS_from));
  absl::StatusOr<ImportedDecoder> imported = ImportDecoder(file, layout.config, layout.shapes, layout.alpha_bar);
  RETURN_IF_ERROR(At(FLAGS_from, imported.status()));
  for (const std::string& note : imported->notes) LOG(WARNING) << FLAGS_from << ": " << note;

  ASSIGN_OR_RETURN(const File lock, LockRunFolder(FLAGS_out));
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(FLAGS_out));
  if (earlier) return BadInput(FLAGS_out, " already holds a run. Give another --out.");
  Manifest manifest;
  manifest.set_build(BuildIdentity());
  manifest.set_step(imported->step);
  *manifest.mutable_config() = layout.config;
  imported->state.merge(InitialTrainerState());
  RETURN_IF_ERROR(WriteResolvedConfig(FLAGS_out, layout.config));
  RETURN_IF_ERROR(SaveSnapshot(*GroupOfOne(), CheckpointHistory(FLAGS_out), manifest, imported->state));
  LOG(INFO) << "Imported step " << imported->step << " into " << FLAGS_out
            << ". `sample` can use it, and `train` can go on with it.";
  return absl::OkStatus();
}

absl::Status Export(const Strings& rest) {
  RETURN_IF_ERROR(CheckFlags("export", {"checkpoint", "out"}, {"no_ema"}));
  if (!rest.empty()) return BadInput("convert export takes only flags, not '", rest[0], "'.");
  const Path out = FLAGS_out;
  if (out.extension() != ".safetensors") return BadInput("--out must end in .safetensors.");
  ASSIGN_OR_RETURN(const Path folder, FindCheckpoint(FLAGS_checkpoint));
  if (Exists(out.parent_path() / "manifest.textproto"))
    return BadInput("--out is inside a checkpoint. Write it elsewhere.");
  ASSIGN_OR_RETURN(CheckpointReader checkpoint, CheckpointReader::Open(folder));
  ASSIGN_OR_RETURN(const DecoderLayout layout, LayOutDecoder(checkpoint.manifest().config()));
  TensorMap weights;
  for (const auto& [name, shape] : layout.shapes) weights[name] = at::empty(shape);
  ASSIGN_OR_RETURN(const bool averaged, checkpoint.ReadWeights(weights, !FLAGS_no_ema));

  Strings notes;
  const TensorMap state = ExportDecoder(layout.config.decoder(), weights, layout.alpha_bar, notes);
  for (const std::string& note : notes) LOG(WARNING) << note;
  RETURN_IF_ERROR(MakeFolders(out.parent_path()));
  RETURN_IF_ERROR(WriteSafetensors(out, state));
  LOG(INFO) << "Wrote the " << (averaged ? "EMA" : "live") << " weights of step " << checkpoint.manifest().step()
            << " to " << FLAGS_out << ".";
  return absl::OkStatus();
}

absl::StatusOr<int> RunConvert(const Strings& words) {
  const std::map<std::string, absl::Status (*)(const Strings&)> actions = {
      {"import", Import}, {"export", Export}, {"config", PrintConfig}};
  const auto action = words.empty() ? actions.end() : actions.find(words[0]);
  if (action == actions.end()) return BadInput("convert needs import, export or config first. See --help.");
  RETURN_IF_ERROR(action->second({words.begin() + 1, words.end()}));
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"convert", dalle2::kHelp, __FILE__, dalle2::RunConvert}, argc, argv);
}
