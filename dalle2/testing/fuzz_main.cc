// libFuzzer's entry. DALLE2_FUZZ_TARGET names the reader. ci/fuzz builds and runs it.

#include <cstdlib>

#include "dalle2/testing/fuzz_targets.h"

// libarchive 3.8.7 leaks the name of a pax attribute that has no value: header_pax_extension returns before it frees
// the name. The library has no frame pointers, so the report shows only the function that allocates its strings.
// An archive that we failed to free would still be reported.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:archive_string_ensure"; }

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const dalle2::FuzzTarget target = dalle2::FuzzTargets().at(std::getenv("DALLE2_FUZZ_TARGET"));
  target({data, size});
  return 0;
}
