#include "dalle2/distributed/platform/host.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "absl/strings/ascii.h"

namespace dalle2 {

namespace fs = std::filesystem;

Host Host::Real() {
  std::error_code error;
  return {"/", fs::read_symlink("/proc/self/exe", error).parent_path().parent_path(), CurrentEnvironment()};
}

bool Host::Has(const fs::path& name) const {
  std::error_code error;
  return fs::exists(At(name), error);
}

std::string Host::Read(const fs::path& name) const {
  std::ostringstream text;
  text << std::ifstream(At(name)).rdbuf();
  return std::string(absl::StripAsciiWhitespace(text.view()));
}

std::vector<fs::path> Host::List(const fs::path& name) const {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(At(name), error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(name / entry->path().filename());
  }
  std::ranges::sort(entries);
  return entries;
}

}  // namespace dalle2
