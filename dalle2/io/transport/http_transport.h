// What the transports that speak HTTP share.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

// The bodies of an answer and of its later pages, which a `Link: <URL>; rel="next"` header names.
absl::StatusOr<std::vector<std::string>> GetPages(const Url& url, const Request& request);

// The file of certificate authorities: the one in `variable`, or else the environment's, the system's, or the one that
// is packed with the program.
std::string CertificateBundle(const char* variable);

}  // namespace dalle2
