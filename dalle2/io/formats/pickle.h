// Python's pickles, protocols 2 to 5, read as data. Where Python would import a name or call it, this only writes down
// the name and the arguments, so nothing in a file is ever executed.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace dalle2 {

struct Pickled {
  enum class Kind {
    kNone,
    kInteger,  // Or a bool.
    kReal,
    kString,  // Or bytes.
    kList,    // Or a tuple or a set.
    kDict,
    kName,       // `text` is "module.name".
    kCall,       // Of the name in `text`, with the arguments in `items`. An OrderedDict is one, and has `entries`.
    kReference,  // To something outside the pickle, described by `items`.
  };

  // The entry of that key, or None.
  const Pickled& operator[](std::string_view key) const;
  const Pickled& operator[](int64_t key) const;
  // The item at that place, or None.
  const Pickled& Item(size_t index) const;

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<const Pickled*> items;
  std::vector<std::pair<const Pickled*, const Pickled*>> entries;
  const Pickled* state = nullptr;  // An object's attributes, if it was given any.
};

// Values may be shared, and may contain themselves.
class Pickle {
 public:
  static absl::StatusOr<Pickle> Parse(std::string_view bytes);

  Pickle(Pickle&&) noexcept = default;
  Pickle& operator=(Pickle&&) noexcept = default;

  const Pickled& root() const { return *root_; }
  // The bytes that it took. More may follow it.
  size_t size() const { return size_; }

  // In the order in which they were made.
  const std::deque<Pickled>& values() const { return values_; }

 private:
  Pickle() = default;

  std::deque<Pickled> values_;
  const Pickled* root_ = nullptr;
  size_t size_ = 0;
};

}  // namespace dalle2
