#!/usr/bin/env bash
# Prints the definition of BuiltInFiles() for the text files that it is given.
set -euo pipefail

echo '#include "dalle2/recipes/built_in_files.h"'
echo 'const std::map<std::string, std::string_view>& dalle2::BuiltInFiles() {'
echo '  static const std::map<std::string, std::string_view> files = {'
for file in "$@"; do
  printf '{"%s", R"built_in(%s\n)built_in"},\n' "$file" "$(cat "$file")"
done
echo '  };'
echo '  return files;'
echo '}'
