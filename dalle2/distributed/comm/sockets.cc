#include "dalle2/distributed/comm/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <system_error>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int port, int type) {
  const addrinfo hints = {
      .ai_flags = AI_NUMERICSERV, .ai_family = host == "localhost" ? AF_INET : AF_UNSPEC, .ai_socktype = type};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found); error != 0) {
    return BadInput("cannot resolve '", host, "', where the ranks are to meet: ", gai_strerror(error),
                    ". Set MASTER_ADDR to a name or an address of rank 0's node that all nodes can reach.");
  }
  return Addresses(found, freeaddrinfo);
}

// The socket's own address and port.
std::pair<std::string, int> Describe(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<sockaddr*>(&address), size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

absl::StatusOr<Listener> ListenAt(const std::string& host, int port) {
  ASSIGN_OR_RETURN(const Addresses address, Resolve(host, port, SOCK_STREAM));
  const int listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  const int no = 0;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (address->ai_family == AF_INET6) setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  if (bind(listener, address->ai_addr, address->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0) {
    return Listener{listener, Describe(listener).second};
  }
  const std::string reason = std::generic_category().message(errno);
  close(listener);
  return BadInput("rank 0 cannot listen on port ", port, ": ", reason, ". Set MASTER_PORT to a free port.");
}

}  // namespace

absl::StatusOr<Listener> Listen(const std::string& host, int port) {
  if (!host.empty()) return ListenAt(host, port);
  absl::StatusOr<Listener> both_families = ListenAt("::", port);
  return both_families.ok() ? both_families : ListenAt("0.0.0.0", port);
}

absl::StatusOr<int> ConnectTo(const std::string& host, int port) {
  ASSIGN_OR_RETURN(const Addresses addresses, Resolve(host, port, SOCK_STREAM));
  std::string reason;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const int connection = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection >= 0 && connect(connection, address->ai_addr, address->ai_addrlen) == 0) return connection;
    reason = std::generic_category().message(errno);
    if (connection >= 0) close(connection);
  }
  return Failure("cannot connect to ", host, ":", port, ": ", reason, ". Check the firewall.");
}

absl::StatusOr<std::string> AddressTowards(const std::string& host) {
  ASSIGN_OR_RETURN(const Addresses addresses, Resolve(host, 9, SOCK_DGRAM));
  // Gloo needs one address family for all ranks, so prefer the one that every node has.
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
      if (address->ai_family != family) continue;
      const int probe = socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
      const bool routed = connect(probe, address->ai_addr, address->ai_addrlen) == 0;
      std::string own = routed ? Describe(probe).first : "";
      close(probe);
      if (routed) return own;
    }
  }
  return BadInput("this node has no route to ", host, ". Set MASTER_ADDR to an address of rank 0 that it can reach.");
}

bool IsLoopbackName(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace dalle2
