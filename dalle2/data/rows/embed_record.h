// The file in which `embed` says which models made the embeddings beside it.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

inline constexpr std::string_view kEmbedRecordName = "dalle2_embed.textproto";
inline constexpr int kEmbedFormat = 1;

// An empty one if the folder has none.
absl::StatusOr<EmbedRecord> ReadEmbedRecord(const Url& folder, const Storage& storage);

// Adds the models that made the embeddings in `folder`.
absl::Status AddMakersOf(const Url& folder, const Storage& storage, std::vector<FrozenModel>& frozen);

}  // namespace dalle2
