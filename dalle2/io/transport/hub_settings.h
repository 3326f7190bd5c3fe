// Where the Hugging Face hub and its cache are, from the variables that the hub's own client reads.
#pragma once

#include <string>

#include "dalle2/base/environment.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct Hub {
  static Hub FromEnvironment(const Environment& environment);

  std::string endpoint;  // With no slash at its end.
  Path cache;
  std::string token;  // It is sent to the endpoint only.
  bool offline = false;
};

}  // namespace dalle2
