#include "dalle2/faults/fault_record.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <future>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr std::array<std::string_view, 4> kKindNames = {"crash", "hang", "lost node", "wrong device"};

struct ProcessState {
  std::atomic<int64_t> step = 0;
  absl::Mutex mutex;
  std::string start ABSL_GUARDED_BY(mutex);
  std::vector<RankPlace> places ABSL_GUARDED_BY(mutex);
  Path folder ABSL_GUARDED_BY(mutex);
};

ProcessState& State() {
  static auto* const state = new ProcessState;
  return *state;
}

std::string ToJson(const Fault& fault) {
  nlohmann::ordered_json culprits = nlohmann::ordered_json::array();
  for (const RankPlace& place : fault.culprits) {
    culprits.push_back({{"rank", place.rank},
                        {"host", place.host},
                        {"node", place.node},
                        {"local_rank", place.local_rank},
                        {"gpu", place.gpu}});
  }
  const nlohmann::ordered_json json = {{"version", kVersion},
                                       {"time", absl::FormatTime(absl::RFC3339_full, fault.time, absl::UTCTimeZone())},
                                       {"kind", FaultKindName(fault.kind)},
                                       {"message", fault.message},
                                       {"step", fault.step},
                                       {"culprits", culprits},
                                       {"action", fault.action},
                                       {"gave_up", fault.gave_up},
                                       {"repaired", fault.repaired}};
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

// It throws if a field is missing or has another type.
absl::StatusOr<Fault> FromJson(const Json& json) {
  if (json.at("version") != kVersion) return BadInput("it is not of version ", kVersion, ", which this build reads.");
  Fault fault = {.message = json.at("message"),
                 .step = GetInt64(json.at("step")),
                 .action = json.at("action"),
                 .gave_up = json.at("gave_up"),
                 .repaired = json.at("repaired")};
  if (!absl::ParseTime(absl::RFC3339_full, json.at("time").get<std::string>(), &fault.time, nullptr))
    return BadInput("its time is not in RFC 3339's form.");
  const auto kind = std::ranges::find(kKindNames, json.at("kind").get<std::string>()) - kKindNames.begin();
  if (kind == std::ssize(kKindNames)) return BadInput("its kind is unknown.");
  fault.kind = static_cast<FaultKind>(kind);
  for (const Json& place : json.at("culprits")) {
    fault.culprits.push_back({.rank = GetInt(place.at("rank")),
                              .host = place.at("host"),
                              .node = place.at("node"),
                              .local_rank = GetInt(place.at("local_rank")),
                              .gpu = place.at("gpu")});
  }
  return fault;
}

absl::StatusOr<Fault> ReadFault(const Path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ASSIGN_OR_RETURN(const Json json, ParseShallowJson(text));
  try {
    ASSIGN_OR_RETURN(Fault fault, FromJson(json));
    fault.start = file.stem();
    return fault;
  } catch (const Json::exception& error) {
    return BadInput(error.what(), ".");
  }
}

absl::Status Publish(const Path& folder, const Fault& fault, bool replace) {
  const Path faults = folder / kFaultsFolderName;
  const Path file = FaultFile(folder, fault.start);
  if (!replace && Exists(file)) return absl::OkStatus();
  // A run's folder that has been deleted must not be made again.
  std::error_code error;
  std::filesystem::create_directory(faults, error);
  if (!IsFolder(faults)) return FileError("create the folder", faults, error.value());

  // Each writer has a draft of its own. link() fails if the name is taken, and NFS does that atomically too.
  const Path draft = faults / absl::StrCat(".", NewStartId());
  RETURN_IF_ERROR(WriteFileAtomically(draft, ToJson(fault)));
  if (!replace && (link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST)) return RemoveTree(draft);
  return RenameDurably(draft, file);  // Also on a file system that has no links.
}

}  // namespace

std::string_view FaultKindName(FaultKind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

std::string RankPlace::Describe() const {
  if (rank < 0) return node;
  if (node.empty()) return absl::StrCat("rank ", rank);
  return absl::StrCat("rank ", rank, " on ", node, " (local rank ", local_rank, gpu.empty() ? "" : ", ", gpu, ")");
}

std::vector<Fault> ReadFaults(const Path& folder) {
  std::vector<Fault> faults;
  for (const std::string& name : ListFolder(folder / kFaultsFolderName).value_or(std::vector<std::string>())) {
    if (name.starts_with('.') || !name.ends_with(".json")) continue;
    const Path file = folder / kFaultsFolderName / name;
    const absl::StatusOr<Fault> fault = ReadFault(file);
    LOG_IF(WARNING, !fault.ok()) << "skipping " << file.string() << ": " << fault.status().message();
    if (fault.ok()) faults.push_back(*fault);
  }
  std::ranges::stable_sort(faults, {}, &Fault::time);
  return faults;
}

absl::Status WriteFault(const Path& folder, const Fault& fault) { return Publish(folder, fault, /*replace=*/true); }

Path FaultFile(const Path& folder, std::string_view start) {
  return folder / kFaultsFolderName / absl::StrCat(start, ".json");
}

std::string NewStartId() {
  return absl::StrFormat("%s-%08x", absl::FormatTime("%Y%m%dT%H%M%SZ", absl::Now(), absl::UTCTimeZone()),
                         std::random_device()());
}

void SetFaultStart(std::string start, std::vector<RankPlace> places) {
  ProcessState& state = State();
  const absl::MutexLock lock(state.mutex);
  state.start = std::move(start);
  state.places = std::move(places);
}

std::string FaultStart() {
  ProcessState& state = State();
  const absl::MutexLock lock(state.mutex);
  return state.start;
}

RankPlace PlaceOfRank(int rank) {
  ProcessState& state = State();
  const absl::MutexLock lock(state.mutex);
  return rank >= 0 && rank < std::ssize(state.places) ? state.places[rank] : RankPlace{.rank = rank};
}

void SetFaultFolder(const Path& folder) {
  ProcessState& state = State();
  const absl::MutexLock lock(state.mutex);
  state.folder = folder;
}

Path FaultFolder() {
  ProcessState& state = State();
  const absl::MutexLock lock(state.mutex);
  return state.folder;
}

void SetFaultStep(int64_t step) { State().step = step; }

void RecordFault(FaultKind kind, std::string_view message, const std::vector<int>& culprit_ranks) {
  Fault fault = {.time = absl::Now(), .kind = kind, .message = std::string(message), .step = State().step};
  for (const int rank : culprit_ranks) fault.culprits.push_back(PlaceOfRank(rank));
  fault.start = FaultStart();
  if (fault.start.empty()) fault.start = NewStartId();
  const Path folder = FaultFolder();
  if (folder.empty()) return;

  // The fault may be that the file system hangs, and the caller must still be able to exit.
  std::packaged_task<absl::Status()> write(
      [folder, fault] { return Publish(folder, fault, /*replace=*/fault.kind == FaultKind::kWrongDevice); });
  std::future<absl::Status> written = write.get_future();
  std::thread(std::move(write)).detach();
  const bool in_time = written.wait_for(std::chrono::seconds(10)) == std::future_status::ready;
  const absl::Status status = in_time ? written.get() : Failure(folder.string(), " does not answer.");
  LOG_IF(WARNING, !status.ok()) << "the fault is not recorded: " << status.message();
}

}  // namespace dalle2
