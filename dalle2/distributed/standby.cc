#include "dalle2/distributed/standby.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_split.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/comm/c10d_group.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/faults/fault_record.h"

namespace dalle2 {
namespace {

// What the new rank 0 offers.
struct Master {
  std::string host;
  Listener store = {-1, 0};
  Listener standby = {-1, 0};
};

absl::StatusOr<Master> BecomeMaster(const World& world) {
  Master master;
  ASSIGN_OR_RETURN(master.host, AddressTowards(world.master_host));
  // On the old master's node, its name may resolve to loopback. The other nodes reach it by that name.
  if (IsLoopbackName(master.host)) master.host = world.master_host;
  const std::string address = IsLoopbackName(master.host) ? master.host : "";
  ASSIGN_OR_RETURN(master.store, Listen(address, 0));
  ASSIGN_OR_RETURN(master.standby, Listen(address, 0));
  return master;
}

// Only the rank `leader` gets the sockets.
absl::StatusOr<Master> ChooseMaster(int leader, const World& world, Communicator& group) {
  absl::StatusOr<Master> master = world.rank == leader ? BecomeMaster(world) : Master();
  RETURN_IF_ERROR(AllReduceStatus(group, master.status()));
  const std::string own = absl::StrCat(master->host, " ", master->store.port, " ", master->standby.port);
  const std::vector<std::string> words = absl::StrSplit(group.AllGather(own)[leader], ' ');
  master->host = words[0];
  master->store.port = std::stoi(words[1]);
  master->standby.port = std::stoi(words[2]);
  return master;
}

// Gives this rank its new numbers, in `world` and in the fault record.
void Renumber(const std::vector<int>& kept, World& world) {
  const RankPlace own = PlaceOfRank(world.rank);
  std::vector<RankPlace> places;
  world.local_size = 0;
  for (const int old_rank : kept) {
    RankPlace place = PlaceOfRank(old_rank);
    place.rank = static_cast<int>(places.size());
    if (old_rank == own.rank) {
      world.rank = place.rank;
      world.local_rank = world.local_size;
    }
    if (place.node == own.node) ++world.local_size;
    places.push_back(place);
  }
  world.size = static_cast<int>(places.size());
  SetFaultStart(FaultStart(), std::move(places));
  SetLoggingRank(world.rank, world.size);
}

}  // namespace

absl::StatusOr<Standby> Standby::KeepOnly(const std::vector<int>& kept, std::chrono::seconds timeout,
                                          Meeting& meeting) {
  World& world = meeting.world;
  if (std::ssize(kept) == world.size) return Standby();
  ASSIGN_OR_RETURN(const Master master, ChooseMaster(kept[0], world, *meeting.group));
  const bool is_kept = std::ranges::binary_search(kept, world.rank);
  const absl::StatusOr<int> connection = is_kept ? -1 : ConnectTo(master.host, master.standby.port);
  RETURN_IF_ERROR(AllReduceStatus(*meeting.group, connection.status()));
  meeting.group->Close();
  meeting.group = nullptr;

  Standby standby;
  standby.listener_ = master.standby.socket;
  standby.connection_ = *connection;
  if (!is_kept) return standby;
  Renumber(kept, world);
  world.master_host = master.host;
  world.master_port = master.store.port;
  world.master_socket = master.store.socket;
  world.launcher_serves = false;
  ASSIGN_OR_RETURN(meeting.group, Connect(world, timeout));
  return standby;
}

int Standby::WaitForJob() const {
  unsigned char status = 0;
  ssize_t count = read(connection_, &status, 1);
  while (count < 0 && errno == EINTR) count = read(connection_, &status, 1);
  if (count == 1) return status;
  sleep(1);  // A launcher reports the status of the first process that fails, and that should be a rank's.
  return kExitFailure;
}

void Standby::Release(int exit_status) const {
  if (listener_ < 0) return;
  // The connections have waited in the listener's queue since the start.
  fcntl(listener_, F_SETFL, O_NONBLOCK);
  const auto status = static_cast<unsigned char>(exit_status);
  for (int peer = accept(listener_, nullptr, nullptr); peer >= 0; peer = accept(listener_, nullptr, nullptr)) {
    send(peer, &status, 1, MSG_NOSIGNAL);
    close(peer);
  }
}

}  // namespace dalle2
