// The machine, as files and variables. Tests point `root` at a fake /proc, /sys, /dev and /opt.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dalle2/base/environment.h"

namespace dalle2 {

struct Host {
  static Host Real();

  // The path of an absolute name under `root`.
  std::filesystem::path At(const std::filesystem::path& name) const { return root / name.relative_path(); }
  bool Has(const std::filesystem::path& name) const;
  // Without white space at its ends. "" if it cannot be read.
  std::string Read(const std::filesystem::path& name) const;
  // The absolute names of a folder's entries, sorted. None if it cannot be read.
  std::vector<std::filesystem::path> List(const std::filesystem::path& name) const;

  std::filesystem::path root = "/";
  std::filesystem::path installation;  // The folder above the program's: /opt/dalle2 in the image.
  Environment environment;
};

}  // namespace dalle2
