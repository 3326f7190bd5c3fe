#include "dalle2/testing/files.h"

#include <cstdlib>

#include "dalle2/base/logging.h"
#include "gtest/gtest.h"

namespace dalle2 {

Path NewFolder() {
  std::string pattern = testing::TempDir() + "caseXXXXXX";
  PCHECK(mkdtemp(pattern.data()) != nullptr);
  return pattern;
}

void Put(const Path& path, std::string_view contents) {
  CHECK_EQ(MakeFolders(path.parent_path()), absl::OkStatus());
  CHECK_EQ(File::Create(path).value().Write(contents), absl::OkStatus());
}

std::string Contents(const Path& path) { return ReadFile(path).value(); }

}  // namespace dalle2
