// The record of a run's faults: what went wrong, on which devices, and what was done about it. The ranks and their
// supervisors write it. The report reads it, and so does whoever decides on a restart.
//
// A start is one life of a job's processes, and it ends with at most one fault. That fault is the file
// RUN/faults/START.json, where RUN is the folder of metrics.jsonl, which in a recipe is the stage's. A file appears
// whole or not at all, so the record needs no locks, and any number of ranks on any hosts may try to write it.
//
// A rank needs three calls:
//
//   SetFaultFolder(folder);  // Once the run's folder is this job's.
//   SetFaultStep(step);      // After resuming, and after each step.
//   RecordFault(FaultKind::kHang, "rank 3 on n2 is alive, but stuck.", {3});  // Then exit with status 1.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kFaultsFolderName = "faults";

enum class FaultKind : std::uint8_t {
  kCrash,        // A rank ended, or its NCCL failed.
  kHang,         // A rank, its GPU or the network stood still.
  kLostNode,     // A supervisor found that a node was gone, or failed `doctor`.
  kWrongDevice,  // A device computed wrong results. Later starts leave the culprits out.
};

// "crash", "hang", "lost node" or "wrong device".
std::string_view FaultKindName(FaultKind kind);

// Where a rank runs. A supervisor that blames a whole node fills in only `node`.
struct RankPlace {
  int rank = -1;
  std::string host;
  std::string node;     // Slurm's name for the host, or DALLE2_NODE_NAME. Otherwise it equals `host`.
  int local_rank = -1;  // As the launcher numbered it, before any rank was left out.
  std::string gpu;      // Its UUID, or "" on a CPU.

  // "rank 3 on n2 (local rank 1, GPU-5f0c...)", or "n2" for a whole node.
  std::string Describe() const;
  bool operator==(const RankPlace&) const = default;
};

struct Fault {
  std::string start;  // From NewStartId.
  absl::Time time;    // When it was recorded.
  FaultKind kind = FaultKind::kCrash;
  std::string message;
  int64_t step = 0;                 // The last step that is known to have ended.
  std::vector<RankPlace> culprits;  // Empty if nobody can be blamed.

  std::string action;     // What a supervisor did, such as "Restarted on 2 of 3 nodes." It is "" if there was none.
  bool gave_up = false;   // The supervisor did not restart.
  bool repaired = false;  // The user has taken the culprits back.
};

// The faults of the run in `folder`, oldest first. It warns of a file that it cannot read, and goes on without it.
std::vector<Fault> ReadFaults(const Path& folder);

// Adds the fault, or replaces the one that has the same start.
absl::Status WriteFault(const Path& folder, const Fault& fault);

Path FaultFile(const Path& folder, std::string_view start);

// A supervisor puts the name of the start into this environment variable, so that it can find the start's fault.
inline constexpr const char* kStartVariable = "DALLE2_START";

// A name that no other start has, such as "20270102T030405Z-5f0c91d2".
std::string NewStartId();

// The functions below share one state for the whole process. Any thread may call them.

// JoinJob calls this with the same values on all ranks. `places` is indexed by rank.
void SetFaultStart(std::string start, std::vector<RankPlace> places);
std::string FaultStart();

// Before SetFaultStart, the result has only its `rank`.
RankPlace PlaceOfRank(int rank);

// The folder of the run or stage that is training. While it is empty, RecordFault writes nothing.
void SetFaultFolder(const Path& folder);
Path FaultFolder();

// This is one atomic store.
void SetFaultStep(int64_t step);

// Records why this start is about to end. All ranks may call it: the first account is kept, except that a wrong device
// replaces any other kind. It never fails, and waits at most 10 seconds for the file system.
void RecordFault(FaultKind kind, std::string_view message, const std::vector<int>& culprit_ranks);

}  // namespace dalle2
