// Stands in for both libfabric and aws-ofi-nccl in node_test.cc: the two symbols that we look at.

#include <cstdint>
#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" uint32_t fi_version() { return 1 << 16 | std::strtol(std::getenv("FAKE_LIBFABRIC_MINOR"), nullptr, 10); }

extern "C" const char* const ncclNetPlugin_v9[] = {"Fake Libfabric"};
// NOLINTEND(readability-identifier-naming)
