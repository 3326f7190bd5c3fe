#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/cli/command.h"
#include "dalle2/cluster/slurm_script.h"
#include "dalle2/config/fields.h"
#include "dalle2/encoders/open_data.h"
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/registry.h"
#include "dalle2/io/transport/hub.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/recipes/recipe_of_run.h"
#include "dalle2/recipes/recipe_run.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/score_sheet.h"
#include "gflags/gflags.h"

DEFINE_string(config, "", "The training config. Default: the run's own, or else the demo.");
DEFINE_string(output_dir, "", "A folder that all nodes share. Default: runs/NAME, after the config.");
DEFINE_string(stage, "", "Train only this stage of a recipe or a cascade.");
DEFINE_bool(amend, false, "Resume with another optimizer, EMA, batch size or data, and record the change.");
DEFINE_string(from, "", "Branch from this checkpoint into --output_dir. It may change what --amend may.");
DEFINE_string(site, "generic", "aws_p4d, juwels_booster, juwels_v100, generic, or a file like those in configs/sites.");
DEFINE_string(image, "", "The .sif to run. Default: the image that this runs in, or else this program itself.");
DEFINE_int32(nodes, 1, "Nodes.");
DEFINE_string(time, "", "The limit of one turn in the queue. The job then requeues itself. Default: the site's.");
DEFINE_string(account, "", "The project to charge. Default: the site's.");
DEFINE_string(partition, "", "Default: the site's.");
DEFINE_bool(print, false, "Print the script instead of submitting it.");
DEFINE_bool(dry_run, false, "The same as --print.");

namespace dalle2 {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

constexpr std::string_view kHelp =
    R"(Writes a Slurm script that trains until the run is done, and submits it. The job requeues itself before its
time limit, and restarts after a fault.

Usage:    dalle2 launch --config=FILE --output_dir=DIR --site=NAME --nodes=N [flags] [key=value ...]
Example:  dalle2 launch --config=decoder.json --output_dir=runs/a --site=aws_p4d --nodes=4 --image=dalle2.sif

key=value overrides the config, and site.key=value the site (dalle2/config/site.proto).
)";

// Takes the site.key=value out of `overrides`.
absl::StatusOr<Site> LoadSite(Strings& overrides) {
  const absl::StatusOr<std::string> text = ReadSiteText(FLAGS_site);
  RETURN_IF_ERROR(At("--site", text.status()));
  Site site;
  RETURN_IF_ERROR(ParseText(*text, FLAGS_site, site));
  Strings own;
  std::erase_if(overrides, [&](std::string_view entry) {
    if (!absl::ConsumePrefix(&entry, "site.")) return false;
    own.emplace_back(entry);
    return true;
  });
  RETURN_IF_ERROR(At("site", ApplyOverrides(own, site)));
  if (!FLAGS_time.empty()) site.set_time(FLAGS_time);
  if (!FLAGS_account.empty()) site.set_account(FLAGS_account);
  if (!FLAGS_partition.empty()) site.set_partition(FLAGS_partition);
  RETURN_IF_ERROR(At("site", CheckBounds(site)));
  return site;
}

Path Absolute(const Path& path) { return (fs::absolute(path).lexically_normal() / "").parent_path(); }

// The folder that a job must see to read a file, a folder or a pattern: as it is named, and where its links lead.
// From inside an image it may be out of sight, and then only its name can tell.
void AddFoldersOf(const Path& name, std::vector<Path>& folders) {
  Path path = Absolute(name);
  while (!Exists(path) && path.string().find_first_of("{*") != std::string::npos) path = path.parent_path();
  const bool is_file = Exists(path) ? !IsFolder(path) : absl::StrContains(path.filename().string(), ".tar");
  folders.push_back(is_file ? path.parent_path() : path);
  if (Exists(path)) folders.push_back(is_file ? fs::canonical(path).parent_path() : fs::canonical(path));
}

// The local folders that a stage reads, and its caches.
absl::Status AddFoldersOf(const Config& config, std::vector<Path>& folders) {
  Strings names = {config.train().init_from()};
  bool uses_hub = false;
  Strings encoders = EncoderNames(config.encoder());
  if (MakeFamily(config)->Inputs().repa) encoders.push_back(config.encoder().dinov2());
  for (const std::string& name : encoders) {
    if (Exists(name)) names.push_back(name);
    uses_hub = uses_hub || (!name.starts_with("stage:") && !Exists(name));
  }
  for (const DataConfig::Source& source : SourcesOf(config.data())) {
    for (const std::string& typed : {source.url(), source.image_embeddings_url(), source.text_embeddings_url(),
                                     source.metadata_url(), source.latents_url()}) {
      for (const std::string_view part : absl::StrSplit(typed, "::")) {
        if (Url::Parse(typed).value_or(Url()).is_local() && !IsBuiltInData(typed))
          names.emplace_back(absl::StripPrefix(part, "file://"));
      }
    }
  }
  // A prior finds text_emb/ and metadata/ beside its img_emb/.
  if (const Path data = Absolute(config.data().url() + "/."); data.filename() == "img_emb")
    names.push_back(data.parent_path());
  Strings caches = {config.data().index_dir()};
  if (!ConfiguredScores(config.evaluate()).empty()) {
    // This also downloads them while there is a network.
    ASSIGN_OR_RETURN(const std::vector<Path> networks, FetchMetricNetworks(config, ""));
    for (const Path& extractor : networks) {
      if (Exists(extractor)) names.push_back(IsFolder(extractor) ? extractor : Absolute(extractor).parent_path());
    }
    caches.push_back(FeatureCacheFolder(config.evaluate()));
    uses_hub = true;
  }
  if (uses_hub)
    caches.push_back(config.encoder().has_cache_dir() ? config.encoder().cache_dir()
                                                      : Hub::FromEnvironment(CurrentEnvironment()).cache.string());
  for (const std::string& cache : caches) {
    RETURN_IF_ERROR(MakeFolders(cache));
    names.push_back(cache);
  }
  // Each node has its own of these, so the folders above them are bound.
  if (config.parallel().has_offload_dir()) names.push_back(Absolute(config.parallel().offload_dir()).parent_path());
  if (config.data().remote().has_cache_dir())
    names.push_back(Absolute(config.data().remote().cache_dir()).parent_path());
  for (const std::string& name : names) {
    if (!name.empty() && name != "/" && !name.starts_with("stage:")) AddFoldersOf(Path(name), folders);
  }
  return absl::OkStatus();
}

absl::Status ChooseProgram(const std::vector<Recipe::Stage>& stages, SlurmJob& job) {
  const Environment environment = CurrentEnvironment();
  job.image = FLAGS_image;
  for (const char* name : {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}) {
    if (job.image.empty()) job.image = Lookup(environment, name);
  }
  if (job.image.empty()) {
    const Path here = fs::read_symlink("/proc/self/exe").parent_path();
    job.program =
        here.filename() == "libexec" ? Strings{here.parent_path() / "bin/dalle2", "train"} : Strings{here / "train"};
    // The wheel's `dalle2` names itself here, because the job must find PyTorch's libraries through it too.
    if (const std::string launcher = Lookup(environment, "DALLE2_LAUNCHER"); !launcher.empty()) {
      job.program = {launcher, "train"};
    }
    if (Exists(job.program[0])) return absl::OkStatus();
    return BadInput(job.program[0], " is missing. Build //dalle2:train, or give --image.");
  }
  if (job.image.extension() == ".tar") {
    return BadInput("--image is an OCI archive. Convert it once: apptainer build dalle2.sif oci-archive:", FLAGS_image);
  }
  // From inside a container, the image itself may be out of sight.
  if (!Exists(job.image) && !FLAGS_image.empty() && !environment.contains("SINGULARITY_CONTAINER")) {
    return BadInput("--image: ", FLAGS_image, " does not exist.");
  }
  job.image = Absolute(job.image);
  job.program = {"/opt/dalle2/bin/dalle2", "train"};
  job.folders = {job.working_folder, job.output_dir};
  if (Exists(FLAGS_config)) AddFoldersOf(Path(FLAGS_config), job.folders);  // Otherwise it is built in.
  // A branch copies its history from the run that holds the checkpoint.
  if (const absl::StatusOr<Path> parent = FindCheckpoint(FLAGS_from); parent.ok() && !FLAGS_from.empty()) {
    const Path checkpoint = Absolute(*parent);
    const bool is_in_run = checkpoint.parent_path().filename() == "checkpoints";
    AddFoldersOf(is_in_run ? checkpoint.parent_path().parent_path() : checkpoint, job.folders);
  }
  for (const Recipe::Stage& stage : stages) RETURN_IF_ERROR(AddFoldersOf(stage.config(), job.folders));
  // Binding these would hide the program.
  std::erase_if(job.folders, [](const Path& folder) {
    return folder == "/opt" || folder == "/usr" || (folder / "").string().starts_with("/opt/dalle2/");
  });
  return absl::OkStatus();
}

// In a checkout, the two other commands that a restart runs may not have been built.
absl::Status CheckRestartCommands(const SlurmJob& job, Site& site) {
  for (const char* command : {"doctor", "restarts"}) {
    const std::string program = Sibling(job.program, command)[0];
    if (site.max_restarts() == 0 || !job.image.empty() || Exists(program)) continue;
    const std::string text =
        program + " is missing, so the job cannot restart after a fault. Build //dalle2:doctor and //dalle2:restarts.";
    if (site.has_max_restarts() || site.spare_nodes() > 0) return BadInput(text);
    LOG(WARNING) << text;
    site.set_max_restarts(0);
  }
  return absl::OkStatus();
}

// Finds now what would otherwise be found after hours in the queue, and the numbers of nodes that the run cannot use.
absl::Status CheckRun(const Config& config, const Site& site, const Path& output_dir, std::set<int>& unfit_counts) {
  const int ranks = FLAGS_nodes * RanksPerNode(site);
  if (site.start_with_min_nodes() && !config.train().has_global_batch_size()) {
    return BadInput(
        "with site.start_with_min_nodes, the queue would decide what train.batch_size_per_rank adds up to. Set "
        "train.global_batch_size.");
  }
  ASSIGN_OR_RETURN(Task task, MakeTask(config, at::kCPU));
  RETURN_IF_ERROR(
      CheckConfigOfRun(task.config, ranks, {.folder = output_dir, .amend = FLAGS_amend, .from = FLAGS_from}));
  for (int nodes = site.min_nodes(); nodes < FLAGS_nodes; ++nodes) {
    if (!CanTrainOn(task.config, nodes * RanksPerNode(site))) unfit_counts.insert(nodes);
  }
  if (!config.checkpoint().has_mirror_url()) RETURN_IF_ERROR(CheckCheckpointsAreThere(output_dir));
  if (!NeedsSampleCount(config.train())) WarnIfItCannotLearn(config, Plan(task.config, 0).last_step());
  const bool later =
      std::ranges::any_of(EncoderNames(EncodersInUse(*MakeFamily(config))), [&](const std::string& name) {
        return name.starts_with("stage:") && !FindCheckpoint(ResolveStage(name, output_dir)).ok();
      });
  if (IsBuiltInData(config.data().url()) || later) return absl::OkStatus();
  // This also downloads the encoders while there is a network. Compute nodes may mount what a login node does not.
  if (const absl::Status data = task.open_data(task.config.data(), output_dir, *GroupOfOne()).status(); !data.ok()) {
    LOG(WARNING) << data.message() << " The job will fail, unless the compute nodes see other files than this one.";
  }
  return absl::OkStatus();
}

absl::StatusOr<int> Submit(const Path& script) {
  std::string path = script;
  std::string program = "sbatch";
  const std::array<char*, 3> arguments = {program.data(), path.data(), nullptr};
  pid_t child = 0;
  if (posix_spawnp(&child, "sbatch", nullptr, nullptr, arguments.data(), environ) != 0) {
    return BadInput("the script is written, but there is no sbatch here, as inside an image. Submit it with: sbatch ",
                    ShellQuote(path));
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0)
    return BadInput("sbatch refused ", path, ". Change the flags or the site profile as it says.");
  LOG(INFO) << "The script is " << path << ", and the job's output goes beside it.";
  return kExitDone;
}

absl::StatusOr<int> RunLaunch(Strings overrides) {
  if (FLAGS_nodes < 1 || FLAGS_nodes > 65536) return BadInput("--nodes must be from 1 to 65536.");
  ASSIGN_OR_RETURN(Site site, LoadSite(overrides));
  overrides.insert(overrides.begin(), site.overrides().begin(), site.overrides().end());
  if (site.gpus_per_node() > 0) overrides.insert(overrides.begin(), "train.device=cuda");
  Strings notes;
  ASSIGN_OR_RETURN(const Recipe recipe,
                   LoadRecipeOfRun(FLAGS_config, {.folder = FLAGS_output_dir, .from = FLAGS_from}, overrides, notes));
  ASSIGN_OR_RETURN(const std::vector<Recipe::Stage> stages, StagesToRun(recipe, FLAGS_stage));
  RETURN_IF_ERROR(CheckStages(recipe, stages));
  for (const std::string& note : notes) LOG(WARNING) << note;
  if (site.gpus_per_node() == 0 && stages[0].config().train().device() == TrainConfig::cuda) {
    return BadInput("train.device is cuda, and the site asks for no GPU. Give site.gpus_per_node=N.");
  }

  SlurmJob job = {
      .nodes = FLAGS_nodes,
      .working_folder = fs::current_path(),
      .output_dir = Absolute(FLAGS_output_dir.empty() ? DefaultRunFolder(FLAGS_config) : Path(FLAGS_output_dir))};
  job.name = "dalle2-" + job.output_dir.filename().string();
  const auto folder_of = [&](const Recipe::Stage& stage) { return Absolute(job.output_dir / stage.name()); };
  std::set<int> unfit_counts;
  for (const Recipe::Stage& stage : stages)
    RETURN_IF_ERROR(CheckRun(stage.config(), site, folder_of(stage), unfit_counts));
  job.unfit_counts.assign(unfit_counts.begin(), unfit_counts.end());
  RETURN_IF_ERROR(ChooseProgram(stages, job));
  RETURN_IF_ERROR(CheckRestartCommands(job, site));
  job.stage = FLAGS_stage;
  if (!FLAGS_stage.empty()) job.arguments.push_back("--stage=" + FLAGS_stage);
  if (!FLAGS_config.empty()) job.arguments.push_back("--config=" + FLAGS_config);
  if (FLAGS_amend) job.arguments.emplace_back("--amend");
  if (!FLAGS_from.empty()) job.arguments.push_back("--from=" + FLAGS_from);
  job.arguments.push_back("--output_dir=" + job.output_dir.string());
  job.arguments.insert(job.arguments.end(), overrides.begin(), overrides.end());
  ASSIGN_OR_RETURN(const std::string script, SlurmScript(site, job));
  if (site.gpus_per_node() == 0)
    LOG(INFO) << "The site asks for no GPU, so this job trains on CPUs. site.gpus_per_node=N changes that.";

  // Slurm opens the job's output in it before the script runs, also if the user submits what was printed.
  RETURN_IF_ERROR(At("--output_dir", MakeFolders(job.output_dir)));
  if (FLAGS_print || FLAGS_dry_run) {
    std::cout << script;
    return kExitDone;
  }
  for (const Recipe::Stage& stage : stages) RETURN_IF_ERROR(RunFolderLock::Take(folder_of(stage)).status());
  const Path file = job.output_dir / (FLAGS_stage.empty() ? "job.sbatch" : FLAGS_stage + ".sbatch");
  if (Exists(file) && !absl::StrContains(ReadFile(file).value_or(""), "`dalle2 launch` wrote this"))
    return BadInput(file.string(), " is not a script that `launch` wrote. Move it, or give another --output_dir.");
  RETURN_IF_ERROR(WriteFileAtomically(file, script));
  return Submit(file);
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"launch", dalle2::kHelp, __FILE__, dalle2::RunLaunch}, argc, argv);
}
