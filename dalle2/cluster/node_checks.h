// The checks of `doctor` that need only a node's files.
#pragma once

#include <string>

#include "dalle2/distributed/platform/efa.h"
#include "dalle2/distributed/platform/host.h"

namespace dalle2 {

struct Finding {
  enum class Verdict { kOk, kWarning, kFailure };

  std::string check;
  Verdict verdict;
  std::string text;  // What was found and, unless that is in order, the cure.
};

// What the job would ask of the node.
struct Needs {
  bool gpus = false;
  bool several_nodes = false;
  bool efa = false;
};

Finding CheckFabric(const Host& host, const Efa& efa, const Needs& needs);
Finding CheckLockedMemory(const Host& host, const Needs& needs);
Finding CheckSharedMemory(int64_t free_bytes, const Needs& needs);

}  // namespace dalle2
