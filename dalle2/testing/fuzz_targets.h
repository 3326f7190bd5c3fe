// Each gives any bytes to one of our readers and uses the result. It must return, in little memory, whatever they are.
// The property tests and libFuzzer (ci/fuzz) share them.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace dalle2 {

using FuzzTarget = void (*)(std::string_view bytes);

const std::map<std::string, FuzzTarget>& FuzzTargets();

}  // namespace dalle2
