#include "dalle2/data/scan.h"

#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status ScanRecords(const Layout& layout, const Shard& shard, int64_t most,
                         const std::function<absl::Status(const std::vector<Record>&)>& visit) {
  constexpr int64_t kMostBytes = 64 << 20;
  ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, layout.Open(shard, 0, std::nullopt));
  for (bool more = true; more;) {
    std::vector<Record> records;
    for (int64_t bytes = 0; more && std::ssize(records) < most && bytes < kMostBytes;) {
      ASSIGN_OR_RETURN(std::optional<Record> record, reader->Next());
      more = record.has_value();
      if (more) bytes += records.emplace_back(*std::move(record)).bytes();
    }
    if (!records.empty()) RETURN_IF_ERROR(visit(records));
  }
  return absl::OkStatus();
}

absl::StatusOr<Scanned> Decode(const std::vector<Record>& records, const ReadPlan& plan, const DataContext& context,
                               std::optional<uint64_t> seed, int threads, std::optional<Bucket> size) {
  Scanned scanned = {.batch = EmptyBatch(std::ssize(records), plan, size.value_or(SquareOf(context.config)))};
  std::vector<std::optional<SampleFacts>> facts(records.size());
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(records), threads, [&](int64_t i) -> absl::Status {
    UseOneComputeThread();
    const auto row_seed = seed ? std::optional(Hash(*seed, i)) : std::nullopt;
ASSIGN_OR_RETURN(facts[i], FillRow(records[i], plan, context, row_seed, scanned.batch, i));
    return absl::OkStatus();
  }));
  std::vector<int64_t> usable;
  for (int64_t i = 0; i < std::ssize(facts); ++i) {
    if (!facts[i]) continue;
    usable.push_back(i);
    scanned.facts.push_back(*std::move(facts[i]));
  }
  if (usable.size() == records.size()) return scanned;
  for (auto& [name, tensor] : scanned.batch) tensor = tensor.index_select(0, at::tensor(usable, at::kLong));
  return scanned;
}

}  // namespace dalle2
