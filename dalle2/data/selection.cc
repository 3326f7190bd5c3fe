#include "dalle2/data/selection.h"

#include <map>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/shuffle.h"

namespace dalle2 {
namespace {

constexpr size_t kMostNames = 100;
constexpr size_t kLargestSharedAnswer = 1 << 30;  // It travels in one protobuf message.
// A field that none of this many samples has is taken for a mistake.
constexpr int64_t kMostProbedSamples = 50'000;

// Which fields some samples have.
struct FieldTally {
  void Add(const SampleFilter& filter, const SampleMetadata& metadata, const std::function<std::string()>& name) {
    ++samples;
    bool lacks_one = false;
    for (const FilterTest& test : filter.tests()) {
      if (test.kind != FilterTest::Kind::kField) continue;
      const std::optional<std::string_view> value = metadata.Find(test.name);
      if (value && ParseNumber(*value)) {
        found.insert(test.name);
      } else if (value && text_value.empty()) {
        text_value = absl::StrCat(name(), " has '", *value, "' as its ", test.name);
      }
      lacks_one = lacks_one || !value;
    }
    if (!lacks_one) return;
    for (const auto& [field, value] : metadata.fields) {
      if (names.size() < kMostNames && !names.contains(field) && ParseNumber(value)) names.insert(field);
    }
  }

  void Merge(FieldTally other) {
    samples += other.samples;
    found.merge(other.found);
    if (names.size() < kMostNames) names.merge(other.names);
    if (text_value.empty()) text_value = other.text_value;
  }

  bool Lacks(const FilterTest& test) const {
    return test.kind == FilterTest::Kind::kField && !found.contains(test.name);
  }

  int64_t samples = 0;
  std::set<std::string> found;  // Those of the filter's fields that were a number.
  std::set<std::string> names;  // The numeric fields of the samples that lack one of the filter's.
  std::string text_value;       // The first value of a field of the filter that is no number.
};

absl::Status CheckTally(FieldTally tally, const MetadataSource& source, const DataContext& context) {
  if (!tally.text_value.empty()) {
    return BadInput("data.filter compares numbers, and ", Printable(tally.text_value),
                    ". Write numbers as in 1024 or 0.25, and leave missing ones empty.");
  }
  tally.names.insert(source.other_fields.begin(), source.other_fields.end());
  std::vector<std::string> names;
  names.reserve(tally.names.size());
  for (const std::string& name : tally.names) names.push_back(Printable(name));
  for (const FilterTest& test : context.filter.tests()) {
    if (!tally.Lacks(test)) continue;
    const std::string lack =
        absl::StrCat("data.filter tests ", test.name, ", and none of ", WithCommas(tally.samples), " samples of ",
                     LocationOf(source.config), " has a value for it in ", source.holder);
    // A mix may well have a source without that field.
    if (test.keep_missing && context.config.sources_size() > 1) {
      LOG(WARNING) << lack << ", so all of them pass.";
      continue;
    }
    return BadInput(lack, ".", DidYouMean(test.name, names),
                    names.empty() ? " They have no numeric fields."
                                  : absl::StrCat(" Their numeric fields are ", absl::StrJoin(names, ", "), "."));
  }
  return absl::OkStatus();
}

// Gives what rank 0 has worked out of this source, or else works it out.
absl::StatusOr<std::string> OnceForAllRanks(const MetadataSource& source, const DataContext& context,
                                            const std::function<absl::StatusOr<std::string>(const Storage&)>& work) {
  StorageOptions options = context.storage.options();
  const std::shared_ptr<Catalog> catalog = std::exchange(options.catalog, nullptr);
  const std::string question =
      absl::StrCat("filter ", source.config.SerializeAsString(), " ", context.config.filter().SerializeAsString());
  if (std::optional<Catalog::Answer> known = catalog->Find(question)) return std::move(known->entries[0].name);
  const Storage storage(options);
  RETURN_IF_ERROR(source.prepare(storage));
  ASSIGN_OR_RETURN(std::string answer, work(storage));
  // As an entry, since a job with one rank keeps no contents, and it too may open its data twice.
  if (answer.size() <= kLargestSharedAnswer) catalog->Add(question, {.entries = {{.name = answer}}});
  return answer;
}

// Eight samples to a byte. Each part starts a new byte.
std::string Pack(const std::vector<bool>& bits) {
  std::string bytes((bits.size() + 7) / 8, 0);
  for (size_t i = 0; i < bits.size(); ++i) bytes[i / 8] = static_cast<char>(bytes[i / 8] | (bits[i] ? 1 << i % 8 : 0));
  return bytes;
}

absl::StatusOr<std::vector<std::vector<bool>>> Unpack(std::string_view bytes, const std::vector<int64_t>& sizes) {
  std::vector<std::vector<bool>> parts;
  for (const int64_t size : sizes) {
    if (std::ssize(bytes) < (size + 7) / 8)
      return BadInput("data.url has more samples here than on rank 0. Give all ranks the same data.");
    std::vector<bool>& bits = parts.emplace_back(size);
    for (int64_t i = 0; i < size; ++i) bits[i] = ((bytes[i / 8] >> i % 8) & 1) != 0;
    bytes.remove_prefix((size + 7) / 8);
  }
  return parts;
}

absl::StatusOr<std::string> TestAll(const MetadataSource& source, int64_t parts, FilterScope scope,
                                    const DataContext& context, const Storage& storage) {
  std::vector<std::vector<bool>> passes(parts);
  std::vector<FieldTally> tallies(parts);
  RETURN_IF_ERROR(ForEachInParallel(parts, kWaitingThreads, [&](int64_t part) {
    return source.read(part, storage, [&](const SampleMetadata& metadata, const std::function<std::string()>& name) {
      tallies[part].Add(context.filter, metadata, name);
      passes[part].push_back(context.filter.PassesFields(metadata) &&
                             (scope == FilterScope::kFields || context.PassesSize(metadata, name)));
    });
  }));
  FieldTally all;
  std::string bytes;
  int64_t kept = 0;
  for (int64_t part = 0; part < parts; ++part) {
    all.Merge(std::move(tallies[part]));
    bytes += Pack(passes[part]);
    kept += std::count(passes[part].begin(), passes[part].end(), true);
  }
  RETURN_IF_ERROR(CheckTally(all, source, context));
  const bool is_final = scope == FilterScope::kFieldsAndSize || !context.filter.needs_size();
  LOG(INFO) << "data.filter keeps " << (is_final ? "" : "at most ") << WithCommas(kept) << " of the "
            << WithCommas(all.samples) << " samples of " << LocationOf(source.config) << ".";
  return bytes;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<bool>>> SelectSamples(const MetadataSource& source,
                                                             const std::vector<int64_t>& sizes, FilterScope scope,
                                                             const DataContext& context) {
  const auto test_all = [&](const Storage& storage) {
    return TestAll(source, std::ssize(sizes), scope, context, storage);
  };
  ASSIGN_OR_RETURN(const std::string bytes, OnceForAllRanks(source, context, test_all));
  return Unpack(bytes, sizes);
}

absl::Status CheckFieldsExist(const MetadataSource& source, int64_t parts, const DataContext& context) {
  const auto probe = [&](const Storage& storage) -> absl::StatusOr<std::string> {
    // The first parts may be unlike the others.
    std::vector<int64_t> order(parts);
    std::iota(order.begin(), order.end(), 0);
    Shuffle(order, Hash(0, "fields"));
    FieldTally tally;
    const auto add = std::bind_front(&FieldTally::Add, &tally, std::cref(context.filter));
    for (const int64_t part : order) {
      const bool lacks_one = std::ranges::any_of(context.filter.tests(), std::bind_front(&FieldTally::Lacks, &tally));
      if (!lacks_one || tally.samples >= kMostProbedSamples) break;
      RETURN_IF_ERROR(source.read(part, storage, add));
    }
    RETURN_IF_ERROR(CheckTally(tally, source, context));
    return "";
  };
  return OnceForAllRanks(source, context, probe).status();
}

uint64_t HashOfSelection(const std::vector<bool>& passes) { return Hash(0, Pack(passes)); }

}  // namespace dalle2
