#include "dalle2/distributed/comm/gloo_backend.h"

#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"

namespace dalle2 {

c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store, const World& world,
                                                  const std::string& address, std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  const std::vector<std::string> interfaces =
      absl::StrSplit(Lookup(CurrentEnvironment(), "GLOO_SOCKET_IFNAME"), ',', absl::SkipEmpty());
  for (const std::string& name : interfaces) options->devices.push_back(Gloo::createDeviceForInterface(name));
  if (interfaces.empty()) options->devices.push_back(Gloo::createDeviceForHostname(address));
  options->threads = 2 * static_cast<int>(options->devices.size());
  // Each rank would announce its connections on standard output.
  const absl::Cleanup restore = [buffer = std::cout.rdbuf(nullptr)] { std::cout.rdbuf(buffer); };
  return c10::make_intrusive<Gloo>(store, world.rank, world.size, options);
}

}  // namespace dalle2
