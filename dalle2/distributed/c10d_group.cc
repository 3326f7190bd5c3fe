#include "dalle2/distributed/c10d_group.h"

#include <cstring>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/gloo_backend.h"
#include "dalle2/distributed/gpu.h"
#include "dalle2/distributed/sockets.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace dalle2 {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

StorePtr Under(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

class C10dGroup : public Communicator {
 public:
  C10dGroup(World world, StorePtr store, const std::string& address, std::chrono::seconds timeout)
      : world_(std::move(world)),
        timeout_(timeout),
        store_(std::move(store)),
        gloo_(MakeGlooBackend(Under("gloo", store_), world_, address, timeout)) {}

  // A back end's destructor waits for its collectives, which after an error may never end. The process is about to.
  ~C10dGroup() override {
    gloo_.release();  // NOLINT(bugprone-unused-return-value)
    nccl_.release();  // NOLINT(bugprone-unused-return-value)
  }

  int rank() const override { return world_.rank; }
  int size() const override { return world_.size; }

  Wait AllReduce(const at::Tensor& tensor) override {
    if (tensor.is_cuda() && !nccl_) nccl_ = MakeNcclBackend(Under("nccl", store_), world_, timeout_);
    Tensors tensors = {tensor};
    return [work = (tensor.is_cuda() ? nccl_ : gloo_)->allreduce(tensors)] { work->wait(); };
  }

  std::vector<std::string> AllGather(const std::string& bytes) override {
    const at::Tensor sizes = at::zeros({size()}, at::kLong);
    sizes[rank()] = std::ssize(bytes);
    AllReduce(sizes)();
    const int64_t longest = std::max<int64_t>(sizes.max().item<int64_t>(), 1);
    Tensors own = {at::zeros({longest}, at::kByte)};
    std::memcpy(own[0].data_ptr(), bytes.data(), bytes.size());
    std::vector<Tensors> all = {at::empty({size(), longest}, at::kByte).unbind()};
    gloo_->allgather(all, own)->wait();
    std::vector<std::string> result(size());
    for (int i = 0; i < size(); ++i)
      result[i].assign(static_cast<const char*>(all[0][i].data_ptr()), sizes[i].item<int64_t>());
    return result;
  }

  void Close() override {
    // NCCL's watchdog uses the store, so rank 0 must serve it until every rank's has stopped.
    if (nccl_) nccl_->shutdown();
    nccl_.reset();
    gloo_->barrier()->wait();
    gloo_.reset();
  }

 private:
  World world_;
  std::chrono::seconds timeout_;
  StorePtr store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
};

std::string Arrival(int rank) { return absl::StrCat("arrived/", rank); }

absl::Status WaitForAll(c10d::Store& store, const World& world, std::chrono::seconds timeout) {
  store.set(Arrival(world.rank), HostName());
  if (store.add("arrivals", 1) == world.size) store.set("complete", "");
  try {
    store.wait({"complete"}, timeout);
    return absl::OkStatus();
  } catch (const c10::DistStoreError&) {
    std::vector<int> absent;
    for (int rank = 0; rank < world.size && absent.size() < 16; ++rank) {
      if (!store.check({Arrival(rank)})) absent.push_back(rank);
    }
    return Failure("of ", world.size, " ranks, these did not arrive within ", timeout.count(),
                   " s: ", absl::StrJoin(absent, ", "), ". See their output, or raise parallel.timeout_s.");
  }
}

// The address that other ranks reach this one at. Rank 0's own name may resolve to loopback on its node, as Debian has
// it, and then it takes the address by which another node came.
absl::StatusOr<std::string> OwnAddress(c10d::Store& store, const World& world) {
  ASSIGN_OR_RETURN(std::string own, AddressTowards(world.master_host));
  if (IsLoopbackName(world.master_host)) return own;
  if (!IsLoopbackName(own)) store.set("outside", own);
  if (store.add("addresses", 1) == world.size) store.set("addressed", "");
  store.wait({"addressed"});
  if (!IsLoopbackName(own) || !store.check({"outside"})) return own;
  return AddressTowards(store.get_to_str("outside"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> Connect(const World& world, std::chrono::seconds timeout) {
  if (world.size == 1) return GroupOfOne();
  RETURN_IF_ERROR(AddressTowards(world.master_host).status());
  c10d::TCPStoreOptions options = {.port = static_cast<uint16_t>(world.master_port),
                                   .isServer = world.rank == 0 && !world.launcher_serves,
                                   .waitWorkers = false,
                                   .timeout = timeout};
  if (options.isServer && world.master_socket >= 0) {
    options.masterListenFd = world.master_socket;
  } else if (options.isServer) {
    // Left to itself, the store listens on every interface.
    ASSIGN_OR_RETURN(const Listener listener, Listen(IsLoopbackName(world.master_host) ? world.master_host : "", world.master_port));
    options.masterListenFd = listener.socket;
  }
  StorePtr store;
  try {
    store = Under("dalle2/" + world.attempt, c10::make_intrusive<c10d::TCPStore>(world.master_host, options));
  } catch (const c10::DistError& error) {
    return Failure("cannot reach rank 0 at ", world.master_host, ":", world.master_port, ": ",
                   error.what_without_backtrace(), " Check MASTER_ADDR, MASTER_PORT and the firewall.");
  }
  RETURN_IF_ERROR(WaitForAll(*store, world, timeout));
  ASSIGN_OR_RETURN(const std::string address, OwnAddress(*store, world));
  return std::make_unique<C10dGroup>(world, std::move(store), address, timeout);
}

}  // namespace dalle2
