// The few sockets that ranks need before c10d takes over.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace dalle2 {

struct Listener {
  int socket;
  int port;
};

// Listens on the loopback address `host`, or on every address if it is empty. Port 0 picks a free one.
absl::StatusOr<Listener> Listen(const std::string& host, int port);

// Returns a TCP socket.
absl::StatusOr<int> ConnectTo(const std::string& host, int port);

// This machine's address on the route to `host`. It sends nothing.
absl::StatusOr<std::string> AddressTowards(const std::string& host);

// "localhost", "127.x.y.z" or "::1". A node's own name may resolve to these on that node, and does not count.
bool IsLoopbackName(const std::string& host);

std::string HostName();

}  // namespace dalle2
