#include "dalle2/io/formats/pickle.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

using Kind = Pickled::Kind;

const Pickled& None() {
  static const Pickled none;
  return none;
}

// The stack machine that CPython's Lib/pickletools.py describes. After a fault it goes on with harmless values, and
// stops before the next opcode.
class Machine {
 public:
  Machine(std::string_view bytes, std::deque<Pickled>& values) : rest_(bytes), size_(bytes.size()), values_(values) {}

  absl::StatusOr<const Pickled*> Run() {
    while (sound_) {
      const size_t start = place();
      const auto opcode = static_cast<uint8_t>(Number(1));
      if (opcode == '.') {
        const Pickled* root = Pop();
        if (sound_) return root;
      } else if (sound_ && !Scalar(opcode) && !Container(opcode) && !Object(opcode) && !Bookkeeping(opcode)) {
        return BadInput("its pickle has opcode ", static_cast<int>(opcode), " at byte ", start,
                        ", which is damage or not supported.");
      }
    }
    return BadInput("its pickle is damaged or cut short, near byte ", place(), ".");
  }

  size_t place() const { return size_ - rest_.size(); }

 private:
  bool Scalar(uint8_t opcode) {
    switch (opcode) {
      case 'N':
        Push(Kind::kNone);
        break;
      case 0x88:
      case 0x89:
        Push(Kind::kInteger).integer = opcode == 0x88 ? 1 : 0;
        break;
      case 'K':
        Push(Kind::kInteger).integer = Number(1);
        break;
      case 'M':
        Push(Kind::kInteger).integer = Number(2);
        break;
      case 'J':
        Push(Kind::kInteger).integer = static_cast<int32_t>(Number(4));
        break;
      case 0x8a:
        PushLong(Take(Number(1)));
        break;
      case 0x8b:
        PushLong(Take(Number(4)));
        break;
      case 'G':
        Push(Kind::kReal).real = std::bit_cast<double>(__builtin_bswap64(Number(8)));
        break;
      case 0x8c:
      case 'C':
      case 'U':
        Push(Kind::kString).text = Take(Number(1));
        break;
      case 'X':
      case 'B':
      case 'T':
        Push(Kind::kString).text = Take(Number(4));
        break;
      case 0x8d:
      case 0x8e:
      case 0x96:
        Push(Kind::kString).text = Take(Number(8));
        break;
      default:
        return false;
    }
    return true;
  }

  bool Container(uint8_t opcode) {
    switch (opcode) {
      case ']':
      case ')':
      case 0x8f:
        Push(Kind::kList);
        break;
      case '}':
        Push(Kind::kDict);
        break;
      case 0x85:
      case 0x86:
      case 0x87:
      case 't':
      case 'l':
      case 0x91: {
        std::vector<const Pickled*> items = opcode >= 0x85 && opcode <= 0x87 ? PopMany(opcode - 0x84) : PopToMark();
        Push(Kind::kList).items = std::move(items);
        break;
      }
      case 'a':
      case 'e':
      case 0x90: {
        const std::vector<const Pickled*> items = opcode == 'a' ? PopMany(1) : PopToMark();
        std::ranges::copy(items, std::back_inserter(Top()->items));
        break;
      }
      case 's':
      case 'u': {
        const std::vector<const Pickled*> items = opcode == 's' ? PopMany(2) : PopToMark();
        sound_ = sound_ && items.size() % 2 == 0;
        for (size_t i = 0; i + 1 < items.size(); i += 2) Top()->entries.emplace_back(items[i], items[i + 1]);
        break;
      }
      default:
        return false;
    }
    return true;
  }

  bool Object(uint8_t opcode) {
    switch (opcode) {
      case 'c': {
        const std::string_view module = Line();
        Push(Kind::kName).text = absl::StrCat(module, ".", Line());
        break;
      }
      case 0x93: {
        const std::vector<const Pickled*> parts = PopMany(2);
        Push(Kind::kName).text =
            absl::StrCat(parts[0]->text.substr(0, kLongestName), ".", parts[1]->text.substr(0, kLongestName));
        break;
      }
      case 'R':
      case 0x81:
      case 0x92: {
        const std::vector<const Pickled*> parts = PopMany(opcode == 0x92 ? 3 : 2);
        Pickled& call = Push(Kind::kCall);
        call.text = parts[0]->text.substr(0, kLongestName);
        call.items = FirstItems(*parts[1]);
        // Python 2 gave an OrderedDict its entries as a list of pairs.
        if (call.text == "collections.OrderedDict" && !call.items.empty() && seen_pairs_.insert(call.items[0]).second) {
          for (const Pickled* pair : call.items[0]->items) call.entries.emplace_back(&pair->Item(0), &pair->Item(1));
        }
        break;
      }
      case 'Q': {
        const Pickled* description = Pop();
        Push(Kind::kReference).items = FirstItems(*description);
        break;
      }
      case 'b': {
        const Pickled* state = Pop();
        Top()->state = state;
        break;
      }
      default:
        return false;
    }
    return true;
  }

  bool Bookkeeping(uint8_t opcode) {
    switch (opcode) {
      case 0x80:
        Take(1);
        break;  // The protocol.
      case 0x95:
        Take(8);
        break;  // A frame's length.
      case '(':
        marks_.push_back(stack_.size());
        break;
      case '0':
        Pop();
        break;
      case '1':
        PopToMark();
        break;
      case '2':
        stack_.push_back(Top());
        break;
      case 'q':
      case 'r':
        memo_[Number(opcode == 'q' ? 1 : 4)] = Top();
        break;
      case 0x94:
        memo_.emplace(memo_.size(), Top());
        break;
      case 'h':
      case 'j': {
        const auto found = memo_.find(Number(opcode == 'h' ? 1 : 4));
        stack_.push_back(found == memo_.end() ? Fault() : found->second);
        break;
      }
      default:
        return false;
    }
    return true;
  }

  // A few bytes can name a large value many times over, so only this much of it is ever copied.
  static constexpr size_t kLongestName = 256;
  static std::vector<const Pickled*> FirstItems(const Pickled& list) {
    return {list.items.begin(), list.items.begin() + std::min<int64_t>(std::ssize(list.items), 16)};
  }

  // One beyond 64 bits, such as a random generator's state, becomes None.
  void PushLong(std::string_view bytes) {
    Pickled& value = Push(bytes.size() > 8 ? Kind::kNone : Kind::kInteger);
    if (bytes.empty() || bytes.size() > 8) return;
    value.integer = static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&value.integer, bytes.data(), bytes.size());
  }

  std::string_view Take(uint64_t count) {
    sound_ = sound_ && count <= rest_.size();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  uint64_t Number(size_t size) {
    uint64_t value = 0;
    std::ranges::copy(Take(size), reinterpret_cast<char*>(&value));
    return value;
  }

  std::string_view Line() {
    const std::string_view line = Take(rest_.find('\n'));
    Take(1);
    return line;
  }

  Pickled* Fault() {
    sound_ = false;
    return &values_.emplace_back();
  }

  Pickled& Push(Kind kind) { return *stack_.emplace_back(&values_.emplace_back(Pickled{.kind = kind})); }
  Pickled* Top() { return stack_.empty() ? Fault() : stack_.back(); }

  const Pickled* Pop() {
    const Pickled* top = Top();
    if (!stack_.empty()) stack_.pop_back();
    return top;
  }

  std::vector<const Pickled*> PopMany(size_t count) {
    std::vector<const Pickled*> items(count);
    for (size_t i = count; i-- > 0;) items[i] = Pop();
    return items;
  }

  std::vector<const Pickled*> PopToMark() {
    if (marks_.empty() || marks_.back() > stack_.size()) return {Fault()};
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return PopMany(count);
  }

  std::string_view rest_;
  size_t size_;
  std::deque<Pickled>& values_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<uint64_t, Pickled*> memo_;
  absl::flat_hash_set<const Pickled*> seen_pairs_;
  bool sound_ = true;
};

}  // namespace

const Pickled& Pickled::operator[](std::string_view key) const {
  for (const auto& [name, value] : entries) {
    if (name->kind == Kind::kString && name->text == key) return *value;
  }
  return None();
}

const Pickled& Pickled::operator[](int64_t key) const {
  for (const auto& [number, value] : entries) {
    if (number->kind == Kind::kInteger && number->integer == key) return *value;
  }
  return None();
}

const Pickled& Pickled::Item(size_t index) const { return index < items.size() ? *items[index] : None(); }

absl::StatusOr<Pickle> Pickle::Parse(std::string_view bytes) {
  Pickle pickle;
  Machine machine(bytes, pickle.values_);
  ASSIGN_OR_RETURN(pickle.root_, machine.Run());
  pickle.size_ = machine.place();
  return pickle;
}

}  // namespace dalle2
