// The folder that `embed` writes: which part of the data has which number, and which files are out of date.
//
// Protocol: before any rank writes, rank 0 deletes the files of each part that has changed, and only then records the
// present data. So whenever a job is killed, a part's last file exists only if it is whole and as the record says.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/encoders/embedding.h"
#include "dalle2/encoders/open_data.h"

namespace dalle2 {

struct EmbedPart {
  const Layout* layout;
  Shard shard;
  EmbedRecord::Part record;
};

struct EmbedFolder {
  // Such as img_emb/img_emb_000003.npy. `kind` is "img_emb", "text_emb", "latents" or "metadata".
  Path PathOf(const EmbedRecord::Part& part, std::string_view kind) const;
  Path LastFileOf(const EmbedRecord::Part& part) const { return PathOf(part, kinds.back()); }
  bool IsDone(const EmbedRecord::Part& part) const { return Exists(LastFileOf(part)); }

  Path path;
  bool ordered;
  std::vector<std::string> kinds;  // Of a part's files, in the order in which they are written.
  std::optional<EmbedRecord::Latents> latents;
};

// All ranks call it, while rank 0 holds the folder's lock. It returns all parts of the data, done or not.
absl::StatusOr<std::vector<EmbedPart>> BringUpToDate(const EmbedFolder& folder, const OpenedData& data,
                                                     const EmbedRequest& request, const Job& job);

}  // namespace dalle2
