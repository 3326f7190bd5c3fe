#pragma once

#include <chrono>
#include <string>

#include "dalle2/base/torch.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {

// Listens on `address`, or on the interfaces in GLOO_SOCKET_IFNAME if that is set.
c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store, const World& world,
                                                  const std::string& address, std::chrono::milliseconds timeout);

}  // namespace dalle2
