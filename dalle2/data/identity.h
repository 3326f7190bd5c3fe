// Tells whether data is still what a checkpoint was trained on, or what stored embeddings were made of.
//
// Data is compared in parts, such as tars. Sizes and names show most changes at no cost. If those are equal and so is
// the stamp, a part is the same. Another stamp means a copy or an edit, and only the digest of the bytes tells which.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

enum class Likeness { kSame, kChanged, kInDoubt };

Likeness Compare(const DataPart& before, const DataPart& now);

// "00002.tar has 1,024 bytes, and had 512"
std::string DescribeChange(const DataPart& before, const DataPart& now);
// The first few, and the number of the others.
std::string JoinChanges(const std::vector<std::string>& changes);

// A folder needs a look at each of its files. Unless `thorough`, only a large sample of its parts gets that.
absl::StatusOr<std::vector<DataPart>> StampParts(const Layout& layout, const std::vector<Shard>& parts, bool thorough);

// A part that is in both the earlier and the present data.
struct PartPair {
  Shard shard;
  DataPart before;
  DataPart now;
  // Gives the earlier digest, or 0 if there is none.
  std::function<absl::StatusOr<uint64_t>()> digest_before;
};

// Describes each part that has changed. It reads the parts that are in doubt if they are within data.max_counted_gib.
// Otherwise it takes them for a copy, and warns if the data has not `moved`.
absl::StatusOr<std::vector<std::string>> FindChanges(const Layout& layout, const std::vector<PartPair>& pairs,
                                                     bool moved, const DataConfig& config);

// The bytes that data.max_counted_gib allows, and what a part takes of them. A request has a cost too.
int64_t CountingBudget(const DataConfig& config);
int64_t CostOfReading(const DataPart& part);

// Where a data set is, in a form that is the same from any working folder and holds no credentials.
std::string LocationOf(const DataConfig::Source& source);

// A hash of the names and sizes of all parts. 0 if the identity is empty.
uint64_t Fingerprint(const DataIdentity& identity);

// `config`, with the split rule of each source of `identity` that has one.
DataConfig WithSplitRules(DataConfig config, const DataIdentity& identity);
void ClearSplitRules(DataConfig& config);

// For a part that is made of whole files. Empty URLs are left out.
absl::StatusOr<DataPart> StampOfFiles(const std::vector<Url>& files, const Storage& storage);
absl::StatusOr<uint64_t> DigestOfFiles(const std::vector<Url>& files, const Storage& storage);

// The digest of one file, as its bytes come. It is never 0.
class Digester {
 public:
  void Add(std::string_view bytes);
  uint64_t digest() const;

 private:
  uint32_t checksum_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace dalle2
