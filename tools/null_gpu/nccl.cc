// NCCL for the ranks of one machine. No data moves, but the ranks wait for one another where NCCL's do:
//
// - Creating a communicator blocks the host until all of its ranks have come.
// - So does the first message from one rank to another, until both have come.
// - A collective, or a group of sends and receives, holds up its stream until each peer's device has reached its own.
//
// Calls that meet must agree in their name, count and type. NCCL would hang or mix up data, and this aborts.
// The ranks see one another's calls through a mapped file.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "tools/null_gpu/common.h"
#include "tools/null_gpu/device.h"
#include "tools/null_gpu/streams.h"

namespace null_gpu {
namespace {

constexpr int kMostRanks = 16;

// One rank's side of a sequence of calls.
struct Channel {
  static constexpr int kRemembered = 256;

  std::atomic<bool> connected;
  std::atomic<int64_t> started;  // Calls that the device has reached.
  std::array<std::array<char, 64>, kRemembered> signatures;

  char* Signature(int64_t call) { return signatures[call % kRemembered].data(); }
};

struct SharedRank {
  Channel collectives;
  std::array<Channel, kMostRanks> sends;  // By peer.
  std::array<Channel, kMostRanks> receives;
};

struct Communicator {
  std::string id;
  int rank;
  std::span<SharedRank> ranks;
  bool aborted = false;
};

struct Call {
  const Communicator* communicator;
  cudaStream_t stream;
  std::string signature;
  Channel* own;
  std::vector<Channel*> peers;
  int64_t number = 0;  // In its channel.
};

// Faults on request. A rank is known by its number in the first communicator that it joins.
struct Faults {
  const int64_t stalling_rank = Setting("NULL_GPU_STALL_RANK", -1);
  const int64_t failing_rank = Setting("NULL_GPU_FAIL_RANK", -1);
  int64_t calls_left = Setting("NULL_GPU_FAULT_AFTER", 20);
  int rank = -1;
  bool failed = false;
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;

[[noreturn]] void Die(const std::string& message) {
  fprintf(stderr, "null GPU: %s\n", message.c_str());
  abort();
}

Communicator& CommunicatorAt(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

void Connect(Channel& own, const std::vector<Channel*>& peers) {
  own.connected = true;
  for (const Channel* peer : peers) WaitUntil([peer] { return peer->connected.load(); });
}

std::vector<Channel*> CollectivesOf(const Communicator& communicator) {
  std::vector<Channel*> channels;
  for (SharedRank& rank : communicator.ranks) channels.push_back(&rank.collectives);
  return channels;
}

void Start(Call& call) {
  if (Global<Faults>().failed) return;
  call.number = call.own->started;
  snprintf(call.own->Signature(call.number), sizeof call.own->signatures[0], "%s", call.signature.c_str());
  ++call.own->started;
}

bool IsFinished(const Call& call) {
  if (call.communicator->aborted) return true;
  if (Global<Faults>().failed) return false;
  for (Channel* peer : call.peers) {
    if (peer->started <= call.number) return false;
    if (call.signature == peer->Signature(call.number)) continue;
    Die("the ranks' calls differ. Call " + std::to_string(call.number) + " of rank " +
        std::to_string(call.communicator->rank) + " is " + call.signature + ", and its peer's is " +
        peer->Signature(call.number) + ".");
  }
  return true;
}

void InjectFaults() {
  const Lock lock;
  auto& faults = Global<Faults>();
  if (--faults.calls_left != 0) return;
  faults.failed = faults.rank == faults.failing_rank;
  // A kernel on the default stream that never ends.
  if (faults.rank == faults.stalling_rank) Enqueue(nullptr, nullptr, [] { return false; });
}

// The calls of a group start together, so that two ranks can each send to the other.
void LaunchGroup() {
  if (grouped_calls.empty()) return;
  const auto calls = std::make_shared<std::vector<Call>>(std::exchange(grouped_calls, {}));
  for (const Call& call : *calls) call.own->connected = true;
  for (const Call& call : *calls) Connect(*call.own, call.peers);
  InjectFaults();
  const auto start = [calls] { std::ranges::for_each(*calls, Start); };
  const auto finished = [calls] { return std::ranges::all_of(*calls, IsFinished); };
  Enqueue(calls->front().stream, start, finished);
}

struct Buffer {
  const void* data;
  size_t count;
  ncclDataType_t type;
};

// `sequence` names the channel in the report, alike for all ranks that use it.
ncclResult_t Submit(const char* name, const std::string& sequence, const Buffer& buffer, Call call) {
  if (buffer.count > 0 && !OnDevice(buffer.data)) return ncclInvalidArgument;
  call.signature = name + (" of " + std::to_string(buffer.count)) + ", type " + std::to_string(buffer.type);
  ++CounterOf("nccl", name);
  ++CounterOf("order", call.communicator->id + " " + sequence);
  grouped_calls.push_back(std::move(call));
  if (group_depth == 0) LaunchGroup();
  return ncclSuccess;
}

ncclResult_t Collective(const char* name, const Buffer& buffer, ncclComm_t handle, cudaStream_t stream) {
  const Communicator& group = CommunicatorAt(handle);
  const Call call = {&group, stream, "", &group.ranks[group.rank].collectives, CollectivesOf(group)};
  return Submit(name, "of " + std::to_string(group.ranks.size()), buffer, call);
}

ncclResult_t Message(int from, int to, const Buffer& buffer, ncclComm_t handle, cudaStream_t stream) {
  const Communicator& group = CommunicatorAt(handle);
  if (std::min(from, to) < 0 || std::max(from, to) >= std::ssize(group.ranks)) return ncclInvalidArgument;
  Channel* own = &group.ranks[from].sends[to];
  Channel* peer = &group.ranks[to].receives[from];
  if (group.rank == to) std::swap(own, peer);
  const std::string sequence = std::to_string(from) + ">" + std::to_string(to) + " of 2";
  return Submit("ncclSend or ncclRecv", sequence, buffer, {&group, stream, "", own, {peer}});
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NVIDIA's names.
extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  if (size > kMostRanks) Die("a communicator may have at most " + std::to_string(kMostRanks) + " ranks.");
  const std::string path = std::filesystem::temp_directory_path() / (std::string("null_gpu.") + id.internal);
  const size_t bytes = size * sizeof(SharedRank);
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0) Die("cannot write " + path + ".");
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) Die("cannot map " + path + ".");
  close(file);
  auto* group = new Communicator{id.internal, rank, std::span(static_cast<SharedRank*>(shared), size)};
  Connect(group->ranks[rank].collectives, CollectivesOf(*group));
  unlink(path.c_str());
  const Lock lock;
  if (Global<Faults>().rank < 0) Global<Faults>().rank = rank;
  *handle = reinterpret_cast<ncclComm_t>(group);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* /*config*/) {
  return ncclCommInitRank(handle, size, id, rank);
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* size) {
  *size = static_cast<int>(CommunicatorAt(handle).ranks.size());
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  *rank = CommunicatorAt(handle).rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*handle*/, ncclResult_t* error) {
  const Lock lock;
  *error = Global<Faults>().failed ? ncclSystemError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Lock lock;
  CommunicatorAt(handle).aborted = true;
  return ncclSuccess;
}

NULL_GPU_IGNORED(ncclCommDestroy)
NULL_GPU_IGNORED(ncclCommFinalize)

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth == 0) LaunchGroup();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* data, void* /*result*/, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t handle, cudaStream_t stream) {
  return Collective("ncclAllReduce", {data, count, type}, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* data, void* /*result*/, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm_t handle, cudaStream_t stream) {
  return Collective("ncclReduceScatter", {data, count, type}, handle, stream);
}

ncclResult_t ncclAllGather(const void* data, void* /*result*/, size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return Collective("ncclAllGather", {data, count, type}, handle, stream);
}

ncclResult_t ncclAlltoAll(const void* data, void* /*result*/, size_t count, ncclDataType_t type, ncclComm_t handle,
                          cudaStream_t stream) {
  return Collective("ncclAlltoAll", {data, count, type}, handle, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int /*root*/, ncclComm_t handle,
                       cudaStream_t stream) {
  return Collective("ncclBcast", {data, count, type}, handle, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return Message(CommunicatorAt(handle).rank, peer, {data, count, type}, handle, stream);
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  return Message(peer, CommunicatorAt(handle).rank, {data, count, type}, handle, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace null_gpu
