#include "dalle2/distributed/comm/c10d_group.h"

#include <cstring>
#include <map>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/comm/activity.h"
#include "dalle2/distributed/comm/attempt.h"
#include "dalle2/distributed/comm/gloo_backend.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/distributed/comm/watchdog.h"
#include "dalle2/distributed/platform/gpu.h"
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
  // A subgroup shares the watchdog of the whole job, and is closed with it.
  C10dGroup(World world, StorePtr store, std::string address, std::chrono::seconds timeout, C10dGroup* whole = nullptr)
      : world_(std::move(world)),
        address_(std::move(address)),
        timeout_(timeout),
        whole_(whole == nullptr ? this : whole),
        activity_(whole == nullptr ? std::make_shared<Activity>() : whole->activity_),
        store_(std::move(store)),
        gloo_(MakeGlooBackend(Under("gloo", store_), world_, address_, timeout)) {
    if (whole == nullptr) watchdog_ = std::make_unique<Watchdog>(world_, Gather(HostName()), timeout, activity_);
  }

  // A back end's destructor waits for its collectives, which after an error may never end. The process is about to.
  ~C10dGroup() override {
    gloo_.release();  // NOLINT(bugprone-unused-return-value)
    nccl_.release();  // NOLINT(bugprone-unused-return-value)
  }

  int rank() const override { return world_.rank; }
  int size() const override { return world_.size; }

  Wait AllReduce(const at::Tensor& tensor) override { return Sum(tensor); }

  Wait ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    if (whole.is_cuda()) {
      return Start(whole, [&](c10d::Backend& backend) {
        return backend._reduce_scatter_base(const_cast<at::Tensor&>(part), const_cast<at::Tensor&>(whole));
      });
    }
    // Gloo's own is an all-reduce of a copy. This sends half as much.
    const at::Tensor received = at::empty_like(whole);
    return [wait = AllToAll(received, whole), received, part, ranks = size()]() mutable {
      wait();
      at::Tensor out = part;
      at::sum_out(out, received.view({ranks, -1}), 0);
    };
  }

  Wait GatherParts(const at::Tensor& whole, const at::Tensor& part) override {
    if (whole.is_cuda()) {
      return Start(whole, [&](c10d::Backend& backend) {
        return backend._allgather_base(const_cast<at::Tensor&>(whole), const_cast<at::Tensor&>(part));
      });
    }
    // Gloo's own gathers into a copy of `whole`. A broadcast from each rank works in place.
    const Tensors parts = whole.view({size(), -1}).unbind();
    parts[rank()].copy_(part);
    std::vector<Wait> waits;
    for (int root = 0; root < size(); ++root) {
      Tensors tensors = {parts[root]};
      waits.push_back(
          Start(whole, [&](c10d::Backend& backend) { return backend.broadcast(tensors, {.rootRank = root}); }));
    }
    return [waits] {
      for (const Wait& wait : waits) wait();
    };
  }

  Wait AllToAll(const at::Tensor& received, const at::Tensor& whole) override {
    std::vector<int64_t> equal_parts;
    return Start(whole, [&](c10d::Backend& backend) {
      return backend.alltoall_base(const_cast<at::Tensor&>(received), const_cast<at::Tensor&>(whole), equal_parts,
                                   equal_parts);
    });
  }

  void Exchange(int peer, const Tensors& out, const Tensors& in) override {
    if (out.empty() && in.empty()) return;
    const at::Tensor& any = out.empty() ? in[0] : out[0];
    c10d::Backend& backend = Backend(any);
    std::vector<Work> works;
    Enqueue([&] {
      // NCCL would run a send and a receive one after the other, and so would the peer.
      if (any.is_cuda()) backend.startCoalescing();
      for (const Tensors* tensors : {&out, &in}) {
        for (int tag = 0; tag < std::ssize(*tensors); ++tag) {
          Tensors one = {(*tensors)[tag]};
          works.push_back(tensors == &out ? backend.send(one, peer, tag) : backend.recv(one, peer, tag));
        }
      }
      if (any.is_cuda()) works = {backend.endCoalescing()};
    });
    for (const Work& work : works) Await(work, any.device());
  }

  Communicator& Subgroup(const std::vector<int>& ranks) override {
    if (std::ssize(ranks) == size()) return *this;
    std::unique_ptr<Communicator>& group = subgroups_[ranks];
    if (group != nullptr) return *group;
    World part = world_;
    part.rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
    part.size = static_cast<int>(ranks.size());
    const std::string name = absl::StrCat("group/", ranks.front(), "-", ranks.back(), "-", ranks.size());
    group = part.size == 1 ? GroupOfOne()
                           : std::make_unique<C10dGroup>(part, Under(name, store_), address_, timeout_, whole_);
    return *group;
  }

  // Gloo's all-reduce is a ring of 2 (n - 1) hops. Here each round doubles the number of ranks that a rank has heard
  // from (Hensgen et al., 1988). It may hear from some twice, which does not matter to an OR.
  uint32_t Vote(uint32_t flags) override {
    constexpr int kTag = 1 << 20;  // Above those of Exchange.
    if (watchdog_ != nullptr) watchdog_->CountCall();
    Tensors known = {at::full({1}, int64_t{flags}, at::kLong)};
    Tensors heard = {at::empty({1}, at::kLong)};
    const auto exchange = [&] {
      for (int distance = 1; distance < size(); distance *= 2) {
        const Work receiving = gloo_->recv(heard, (rank() + size() - distance) % size(), kTag);
        const Work sending = gloo_->send(known, (rank() + distance) % size(), kTag);
        receiving->wait();
        sending->wait();
        known[0].bitwise_or_(heard[0]);
      }
    };
    Explained([&] { activity_->WaitForVote(exchange); });
    return static_cast<uint32_t>(known[0].item<int64_t>());
  }

  std::vector<std::string> AllGather(const std::string& bytes) override { return Gather(bytes); }

  std::shared_ptr<Activity> activity() const override { return activity_; }

  void Close() override {
    if (!gloo_) return;
    for (const auto& [ranks, group] : subgroups_) group->Close();
    // NCCL's watchdog uses the store, so rank 0 must serve it until every rank's has stopped.
    if (nccl_) {
      activity_->RemoveNccl(nccl_);
      Explained([&] { activity_->WaitOnHost([&] { nccl_->shutdown(); }); });
      nccl_.reset();
    }
    Await(gloo_->barrier(), at::kCPU);
    // No rank leaves while another still watches it.
    watchdog_ = nullptr;
    gloo_->barrier()->wait();
    gloo_.reset();
  }

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;

  c10d::Backend& Backend(const at::Tensor& tensor) {
    if (!tensor.is_cuda()) return *gloo_;
    if (!nccl_) {
      // Our watchdog must run out of patience first, since it can name the rank at fault.
      nccl_ = MakeNcclBackend(Under("nccl", store_), world_, 2 * timeout_ + std::chrono::minutes(1));
      activity_->AddNccl(nccl_);
    }
    return *nccl_;
  }

  // Runs a call that may block on other ranks. If it fails, the exception says which rank is at fault.
  void Explained(const std::function<void()>& call) const {
    try {
      call();
    } catch (const std::exception& error) {
      if (whole_->watchdog_ == nullptr) throw;
      const std::string_view what = error.what();
      throw std::runtime_error(absl::StrCat(whole_->watchdog_->Explain(), " (",
                                            what.substr(0, std::min<size_t>(what.find('\n'), 200)), ")"));
    }
  }

  void Enqueue(const std::function<void()>& call) const {
    Explained([&] { activity_->Enqueue(call); });
  }

  void Await(const Work& work, at::Device device) const {
    const auto wait = [&] { work->wait(); };
    Explained([&] { device.is_cpu() ? activity_->WaitOnHost(wait) : activity_->WaitOnDevice(device, wait); });
  }

  // Starts a collective on the back end for this tensor. NCCL's first one blocks until all ranks have come.
  Wait Start(const at::Tensor& tensor, const std::function<Work(c10d::Backend&)>& collective) {
    Work work;
    Enqueue([&] { work = collective(Backend(tensor)); });
    return [this, work, device = tensor.device()] { Await(work, device); };
  }

  Wait Sum(const at::Tensor& tensor) {
    // Pipeline stages make different calls, but not of this kind.
    if (watchdog_ != nullptr) watchdog_->CountCall();
    Tensors tensors = {tensor};
    return Start(tensor, [&](c10d::Backend& backend) { return backend.allreduce(tensors); });
  }

  std::vector<std::string> Gather(const std::string& bytes) {
    const at::Tensor sizes = at::zeros({world_.size}, at::kLong);
    sizes[world_.rank] = std::ssize(bytes);
    Sum(sizes)();
    const int64_t longest = std::max<int64_t>(sizes.max().item<int64_t>(), 1);
    Tensors own = {at::zeros({longest}, at::kByte)};
    std::memcpy(own[0].data_ptr(), bytes.data(), bytes.size());
    std::vector<Tensors> all = {at::empty({world_.size, longest}, at::kByte).unbind()};
    Await(gloo_->allgather(all, own), at::kCPU);
    std::vector<std::string> result(world_.size);
    for (int i = 0; i < world_.size; ++i)
      result[i].assign(static_cast<const char*>(all[0][i].data_ptr()), sizes[i].item<int64_t>());
    return result;
  }

  World world_;
  std::string address_;
  std::chrono::seconds timeout_;
  C10dGroup* whole_;
  std::shared_ptr<Activity> activity_;
  StorePtr store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
  std::unique_ptr<Watchdog> watchdog_;
  std::map<std::vector<int>, std::unique_ptr<Communicator>> subgroups_;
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

absl::StatusOr<std::unique_ptr<Communicator>> Connect(World world, std::chrono::seconds timeout) {
  if (world.size == 1) return GroupOfOne();
  RETURN_IF_ERROR(AddressTowards(world.master_host).status());
  // A store that rank 0 serves is new, and holds no keys of an earlier attempt.
  if (world.launcher_serves) {
    ASSIGN_OR_RETURN(world.attempt, AgreeOnAttempt(world, timeout));
  }
  c10d::TCPStoreOptions options = {.port = static_cast<uint16_t>(world.master_port),
                                   .isServer = world.rank == 0 && !world.launcher_serves,
                                   .waitWorkers = false,
                                   .timeout = timeout};
  if (options.isServer && world.master_socket >= 0) {
    options.masterListenFd = world.master_socket;
  } else if (options.isServer) {
    // Left to itself, the store listens on every interface.
    const std::string address = IsLoopbackName(world.master_host) ? world.master_host : "";
    ASSIGN_OR_RETURN(const Listener listener, Listen(address, world.master_port));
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
  return std::make_unique<C10dGroup>(std::move(world), std::move(store), address, timeout);
}

}  // namespace dalle2
