// clip-retrieval's image embeddings for the images that they were made of. Their rows are in no useful order, so they
// are found by the keys in the metadata, at 16 bytes of memory a row.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/io/formats/npy.h"

namespace dalle2 {

class KeyedRows {
 public:
  // `typed` is such a folder, or the img_emb/ in it. The result is null if it is anything else. A length of
  // SampleSpec::kAsStored becomes that of the rows.
  static absl::StatusOr<std::shared_ptr<const KeyedRows>> Open(const std::string& typed, int64_t& length,
                                                               const DataContext& context);

  // Gives `record` its image embedding. Returns false, and notes why, if its key has none of its own.
  absl::StatusOr<bool> Join(Record& record) const;

  const std::vector<FrozenModel>& frozen() const { return frozen_; }

 private:
  struct Place {
    uint64_t key;
    uint32_t file;
    uint32_t row;
  };

  explicit KeyedRows(const DataContext& context) : context_(context) {}
  absl::Status Add(const Url& embeddings, const Url& metadata, int64_t& length);

  const DataContext& context_;
  std::vector<NpyRows> files_;
  std::vector<Place> places_;  // By key.
  std::vector<FrozenModel> frozen_;
};

}  // namespace dalle2
