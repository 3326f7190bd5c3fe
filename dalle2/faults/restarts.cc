#include "dalle2/faults/restarts.h"

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// The folder itself, and in a recipe those of the stages.
std::vector<Path> RunFolders(const Path& output_dir) {
  std::vector<Path> folders = {output_dir};
  if (!Exists(output_dir / "recipe.textproto")) return folders;
  for (const std::string& name : ListFolder(output_dir).value_or(std::vector<std::string>())) {
    if (IsFolder(output_dir / name)) folders.push_back(output_dir / name);
  }
  return folders;
}

// A stage writes an event when it starts, so the one that was training has the newest events.
Path FolderInUse(const Path& output_dir, const std::string& stage) {
  if (!stage.empty() && IsFolder(output_dir / stage)) return output_dir / stage;
  return std::ranges::max(RunFolders(output_dir), {}, [](const Path& folder) {
    std::error_code missing;  // The result is then the oldest time.
    return std::filesystem::last_write_time(folder / "events.jsonl", missing);
  });
}

// 0 if the run has logged no step.
int64_t LastLoggedStep(const Path& folder) {
  const absl::StatusOr<File> file = File::OpenToRead(folder / "metrics.jsonl");
  const int64_t size = file.ok() ? file->Size().value_or(0) : 0;
  std::string tail(std::min<int64_t>(size, 1 << 16), '\0');
  if (tail.empty() || !file->ReadAt(size - std::ssize(tail), std::ssize(tail), tail.data()).ok()) return 0;
  int64_t last = 0;
  for (std::string_view line : absl::StrSplit(tail, '\n')) {
    int64_t step = 0;
    const bool is_whole = line.ends_with('}');
    if (is_whole && absl::ConsumePrefix(&line, R"({"step":)") &&
        absl::SimpleAtoi(line.substr(0, line.find(',')), &step))
      last = std::max(last, step);
  }
  return last;
}

// The count starts again only when a fault comes at a later step than all before it, so it is bounded even if the
// step of the fault varies.
int CountRestartsInARow(const std::vector<Fault>& earlier, const Fault& newest) {
  int restarts = 0;
  int64_t furthest = -1;
  for (const Fault& fault : earlier) {
    if (fault.action.empty()) continue;  // It had no supervisor.
    restarts = fault.step > furthest ? 1 : restarts + 1;
    furthest = fault.gave_up ? -1 : std::max(furthest, fault.step);
  }
  return newest.step > furthest ? 1 : restarts + 1;
}

void AddLostNodes(const std::vector<std::string>& nodes, Fault& fault) {
  if (nodes.empty()) return;
  const std::string sentence = absl::StrCat(" Lost ", absl::StrJoin(nodes, ", "), ".");
  if (!fault.message.ends_with(sentence)) fault.message += sentence;
  // The culprits of this kind are left out until the user takes them back, and a lost node may come back by itself.
  if (fault.kind == FaultKind::kWrongDevice) return;
  if (fault.kind == FaultKind::kCrash) fault.kind = FaultKind::kLostNode;
  for (const std::string& node : nodes) {
    if (std::ranges::count(fault.culprits, node, &RankPlace::node) == 0) fault.culprits.push_back({.node = node});
  }
}

bool NamesWrongDevices(const Fault& fault) { return fault.kind == FaultKind::kWrongDevice && !fault.repaired; }

bool IsSameDevice(const RankPlace& a, const RankPlace& b) {
  return a.gpu == b.gpu && (!a.gpu.empty() || (a.node == b.node && a.local_rank == b.local_rank));
}

}  // namespace

std::vector<FiledFault> ReadFaultsOfJob(const Path& output_dir) {
  std::vector<FiledFault> all;
  for (const Path& folder : RunFolders(output_dir)) {
    for (Fault& fault : ReadFaults(folder)) all.push_back({folder, std::move(fault)});
  }
  std::ranges::stable_sort(all, {}, [](const FiledFault& filed) { return filed.fault.time; });
  return all;
}

std::optional<Path> FindFaultFolder(const Path& output_dir, std::string_view start) {
  for (const Path& folder : RunFolders(output_dir)) {
    if (Exists(FaultFile(folder, start))) return folder;
  }
  return std::nullopt;
}

absl::StatusOr<int> SettleFault(const Path& output_dir, const FailedStart& failed) {
  const Path folder = FindFaultFolder(output_dir, failed.start).value_or(FolderInUse(output_dir, failed.stage));
  std::vector<Fault> earlier = ReadFaults(folder);
  Fault fault = {.start = failed.start, .time = absl::Now(), .message = failed.message};
  if (const auto recorded = std::ranges::find(earlier, failed.start, &Fault::start); recorded != earlier.end()) {
    fault = *recorded;
    earlier.erase(recorded);
  }
  // A rank that fails before it has resumed knows no step.
  if (fault.step == 0) fault.step = LastLoggedStep(folder);
  AddLostNodes(failed.lost_nodes, fault);

  const int restart = CountRestartsInARow(earlier, fault);
  fault.gave_up = restart > failed.max_restarts;
  const std::string reason = absl::StrCat(restart - 1, restart == 2 ? " restart" : " restarts in a row",
                                          " got no further than the step that failed.");
  fault.action = fault.gave_up ? "Gave up: " + reason : failed.action;
  RETURN_IF_ERROR(At("the job is not restarted", WriteFault(folder, fault)));
  if (!fault.gave_up) return restart;
  return Failure("giving up at step ", fault.step, ": ", reason, " The last fault was: ", fault.message);
}

std::vector<RankPlace> WrongDevices(const Path& output_dir) {
  std::vector<RankPlace> devices;
  for (const auto& [folder, fault] : ReadFaultsOfJob(output_dir)) {
    if (NamesWrongDevices(fault)) devices.insert(devices.end(), fault.culprits.begin(), fault.culprits.end());
  }
  return devices;
}

std::vector<int> RanksOnDevices(const std::vector<RankPlace>& places, const std::vector<RankPlace>& wrong) {
  std::set<int> ranks;
  for (const RankPlace& device : wrong) {
    // Several launchers on one host give their CPU ranks the same place, and one device is one rank.
    std::optional<int> found;
    for (const RankPlace& place : places) {
      if (IsSameDevice(place, device) && found != device.rank) found = place.rank;
    }
    if (found) ranks.insert(*found);
  }
  return {ranks.begin(), ranks.end()};
}

absl::StatusOr<std::vector<RankPlace>> TakeDevicesBack(const Path& output_dir, std::string_view name) {
  const auto is_named = [&](const RankPlace& place) {
    return name == "all" || name == place.node || name == place.gpu;
  };
  std::vector<RankPlace> taken;
  for (auto& [folder, fault] : ReadFaultsOfJob(output_dir)) {
    if (!NamesWrongDevices(fault) || std::ranges::none_of(fault.culprits, is_named)) continue;
    std::ranges::copy_if(fault.culprits, std::back_inserter(taken), is_named);
    fault.repaired = std::ranges::all_of(fault.culprits, is_named);
    if (!fault.repaired) std::erase_if(fault.culprits, is_named);  // The others stay out.
    RETURN_IF_ERROR(WriteFault(folder, fault));
  }
  if (!taken.empty()) return taken;
  return BadInput(output_dir.string(), " leaves out no device of '", name,
                  "'. Give a node or a GPU's UUID as `dalle2 restarts` lists it, or all.");
}

}  // namespace dalle2
