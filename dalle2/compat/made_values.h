// Pickled values that no pickle holds: those that describe a safetensors file, and a checkpoint without its wrappers.
#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

// Each value stays where it is for as long as this lives, also if this is moved.
class MadeValues {
 public:
  MadeValues() = default;
  MadeValues(MadeValues&&) noexcept = default;
  MadeValues& operator=(MadeValues&&) noexcept = default;

  Pickled* Add(Pickled value) { return &values_.emplace_back(std::move(value)); }
  const Pickled* Integer(int64_t value) { return Add({.kind = Pickled::Kind::kInteger, .integer = value}); }
  const Pickled* String(std::string text) { return Add({.kind = Pickled::Kind::kString, .text = std::move(text)}); }
  const Pickled* List(std::vector<const Pickled*> items) {
    return Add({.kind = Pickled::Kind::kList, .items = std::move(items)});
  }
  Pickled* Dict() { return Add({.kind = Pickled::Kind::kDict}); }
  void Insert(Pickled& dict, std::string key, const Pickled* value) {
    dict.entries.emplace_back(String(std::move(key)), value);
  }

 private:
  std::deque<Pickled> values_;
};

}  // namespace dalle2
