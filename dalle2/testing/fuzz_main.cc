// libFuzzer's entry. DALLE2_FUZZ_TARGET names the reader. ci/fuzz builds and runs it.

#include <cstdlib>

#include "dalle2/testing/fuzz_targets.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const dalle2::FuzzTarget target = dalle2::FuzzTargets().at(std::getenv("DALLE2_FUZZ_TARGET"));
  target({data, size});
  return 0;
}
