#include "dalle2/data/collection.h"

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/folder/folder_layout.h"
#include "dalle2/data/folder/metadata_table.h"
#include "dalle2/data/parquet/parquet_layout.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/rows/large_rows.h"
#include "dalle2/data/rows/row_layout.h"
#include "dalle2/data/tar/tar_layout.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

enum class Kind { kTars, kParquet, kRows, kPictures };

// What the top of a folder holds.
struct Contents {
  bool tars = false;
  bool arrays = false;
  bool pictures = false;  // Or folders that may hold some.
  bool data_folder = false;
  int64_t images_and_folders = 0;
  std::string parquet;  // One that is no metadata table.
};

absl::StatusOr<Contents> LookInto(const Url& folder, const Storage& storage) {
  Contents found;
  const auto visit = [&](std::string_view name, bool is_folder) {
    if (is_folder) {
      const bool is_of_rows = name == "img_emb" || name == "text_emb" || name == "metadata" || name == "stats";
      found.arrays = found.arrays || name == "img_emb";
      found.pictures = found.pictures || (!is_of_rows && !name.starts_with('.'));
      found.data_folder = found.data_folder || name == "data";
      if (!name.starts_with('.')) ++found.images_and_folders;
      return true;
    }
    found.tars = IsTarName(name);
    found.arrays = found.arrays || name.ends_with(".npy") || name == kEmbedRecordName;
    found.pictures = found.pictures || IsImageName(name);
    if (IsImageName(name)) ++found.images_and_folders;
    if (IsParquetName(name) && !IsMetadataName(name) && (found.parquet.empty() || name < found.parquet))
      found.parquet = name;
    return !found.tars;
  };
  if (folder.is_local()) {
    RETURN_IF_ERROR(VisitFolder(folder.text(), visit));
    return found;
  }
  ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, storage.List(folder));
  for (const FolderEntry& entry : entries) {
    if (!visit(entry.name, entry.is_folder)) break;
  }
  return found;
}

absl::StatusOr<Kind> Recognize(const Url& url, const DataContext& context) {
  const bool pattern = url.text().find_first_of("{*") != std::string::npos || absl::StrContains(url.text(), "::");
  const bool names_file =
      IsTarName(url.name()) || IsParquetName(url.name()) || absl::EndsWithIgnoreCase(url.name(), ".txt");
  const bool is_folder = url.is_local() ? IsFolder(url.text()) : url.can_list() && !pattern && !names_file;
  if (!is_folder) return IsParquetName(url.name()) ? Kind::kParquet : Kind::kTars;
  ASSIGN_OR_RETURN(const Contents top, LookInto(url, context.storage));
  if (top.tars) return Kind::kTars;
  if (top.arrays && !top.pictures) return Kind::kRows;
  // A repository of `datasets` has its Parquet files in data/.
  const bool looks_below = top.parquet.empty() && top.data_folder;
  const Url folder = looks_below ? url / "data" : url;
  ASSIGN_OR_RETURN(const Contents contents, looks_below ? LookInto(folder, context.storage) : top);
  if (contents.parquet.empty() || context.config.order_version() == 1) return Kind::kPictures;
  // With no images beside them, the Parquet files are meant, and their reader says what is wrong with them.
  const bool may_have_images = contents.pictures || (looks_below && top.images_and_folders > 1);
  ASSIGN_OR_RETURN(const bool is_meant, may_have_images ? HoldsImages(folder / contents.parquet, context) : true);
  return is_meant ? Kind::kParquet : Kind::kPictures;
}

absl::StatusOr<std::unique_ptr<Layout>> OpenLayout(const DataConfig::Source& source, const SampleSpec& spec,
                                                   const DataContext& context) {
  if (source.url().empty())
    return BadInput("data.url is not set. Give a folder of images or of .tar shards, or a pattern.");
  const absl::StatusOr<Url> url = Url::Parse(source.url());
  RETURN_IF_ERROR(At("data.url", url.status()));
  // Looking into a folder of millions takes seconds, and its index says what it is.
  std::optional<FolderIndex> index = FolderIndex::Find(*url, context);
  const absl::StatusOr<Kind> kind = index ? Kind::kPictures : Recognize(*url, context);
  RETURN_IF_ERROR(At("data.url", kind.status()));
  if (*kind == Kind::kRows) return OpenRowLayout(source, spec, context);
  if (context.config.has_max_rows())
    return BadInput("data.max_rows is for a folder of embeddings, and ", *url,
                    " is none. Clear it with data.max_rows=");
  if (*kind == Kind::kTars) return OpenTarLayout(source, spec, context);
  if (*kind == Kind::kParquet) return OpenParquetLayout(source, spec, context);
  if (!index) {
    ASSIGN_OR_RETURN(index, FolderIndex::Open(*url, context));
  }
  return OpenFolderLayout(source, *std::move(index), spec, context);
}

absl::Status CheckSources(const DataConfig& config, const SampleSpec& spec) {
  const bool has_own = config.has_url() || config.has_image_embeddings_url() || config.has_text_embeddings_url() ||
                       config.has_metadata_url() || config.has_latents_url();
  if (has_own && !config.sources().empty())
    return BadInput("data.sources takes the place of data.url and the URLs that go with it. Give one or the other.");
  if (config.has_split_rule() && !config.sources().empty())
    return BadInput("data.split_rule goes with data.url. Give each of data.sources a split_rule of its own.");
  for (const DataConfig::Source& source : SourcesOf(config)) {
    if (const int rows = source.split_rule().boundaries_size(); rows != 0 && rows != 3)
      return BadInput("data.split_rule has ", rows, " boundaries. Give three, or none.");
    if (spec.image_embed_dim == 0 && !source.image_embeddings_url().empty()) {
      return BadInput(
          "data.image_embeddings_url is set, and the model takes no image embedding. Clear the URL, or set "
          "decoder.unet.image_embed_dim.");
    }
    if (source.latents_url().empty() != SourcesOf(config)[0].latents_url().empty())
      return BadInput("some of data.sources have a latents_url, and others do not. Give it to all, or to none.");
    if (!source.latents_url().empty()) {
      if (spec.latent_channels == 0)
        return BadInput("data.latents_url is set, and the model does not work on latents. Clear the URL.");
      RETURN_IF_ERROR(SettingsOfLatents(config).status());
    }
    if ((spec.text_embed_dim > 0) == (spec.text_encoding_dim > 0) && !source.text_embeddings_url().empty()) {
      return BadInput(
          "data.text_embeddings_url is set, and the model has no use for it. Clear the URL, or set "
          "decoder.unet.cond_on_text_encodings=true or prior.condition_on_text_encodings=false.");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<DataConfig::Source> SourcesOf(const DataConfig& config) {
  if (!config.sources().empty()) return {config.sources().begin(), config.sources().end()};
  DataConfig::Source source;
  source.set_url(config.url());
  source.set_image_embeddings_url(config.image_embeddings_url());
  source.set_text_embeddings_url(config.text_embeddings_url());
  source.set_metadata_url(config.metadata_url());
  source.set_latents_url(config.latents_url());
  *source.mutable_split_rule() = config.split_rule();
  return {source};
}

void ForgetStoredEmbeddings(DataConfig& config) {
  config.clear_image_embeddings_url();
  config.clear_text_embeddings_url();
  config.clear_latents_url();
  for (DataConfig::Source& source : *config.mutable_sources()) {
    source.clear_image_embeddings_url();
    source.clear_text_embeddings_url();
    source.clear_latents_url();
  }
}

absl::Status CheckDataConfig(const DataConfig& config, const SampleSpec& spec) {
  const DataConfig::Splits& splits = config.splits();
  if (const double sum = splits.train() + splits.val() + splits.test(); std::abs(sum - 1) > 1e-6) {
    return BadInput("data.splits has train ", splits.train(), ", val ", splits.val(), " and test ", splits.test(),
                    ", which add up to ", sum, ". Set all three, so that they add up to 1.");
  }
  const DataConfig::RandomCrop& crop = config.random_crop();
  if (crop.min_scale() > crop.max_scale() || crop.min_ratio() > crop.max_ratio())
    return BadInput("data.random_crop has a minimum above its maximum. Swap them.");
  if (config.has_random_crop() && config.fit() == DataConfig::pad)
    return BadInput("data.fit is pad, and data.random_crop would crop all the same. Clear it with data.random_crop=");
  if (spec.channels == 2 || spec.channels > 4)
    return BadInput("the model's channels is ", spec.channels,
                    ". Images are read as grey (1), colour (3) or colour and opacity (4).");
  if (config.captions().has_encoding() && !IsKnownEncoding(config.captions().encoding())) {
    return BadInput("data.captions.encoding, ", config.captions().encoding(),
                    ", is not known. Give a name such as windows-1251 or shift_jis.");
  }
  RETURN_IF_ERROR(CheckFilterConfig(config.filter()));
  RETURN_IF_ERROR(BucketsOf(config).status());
  return CheckSources(config, spec);
}

absl::StatusOr<Collection> Collection::Open(const DataConfig& config, const SampleSpec& spec,
                                            std::shared_ptr<Catalog> catalog) {
  RETURN_IF_ERROR(CheckDataConfig(config, spec));
  Collection collection = {.context = std::make_unique<DataContext>(config, std::move(catalog))};
  const DataContext& context = *collection.context;
  const auto open = [&](const DataConfig::Source& source, const SampleSpec& rest) {
    return OpenLayout(source, rest, context);
  };
  for (const DataConfig::Source& source : SourcesOf(config)) {
    absl::StatusOr<std::unique_ptr<Layout>> layout = OpenWithLargeRows(source, spec, context, open);
    if (!layout.ok())
      return config.sources().empty()
                 ? layout.status()
                 : At(absl::StrCat("data.sources[", collection.layouts.size(), "]"), layout.status());
    collection.layouts.push_back(*std::move(layout));
    collection.weights.push_back(source.weight());
  }
  return collection;
}

absl::Status Collection::Check() const {
  for (const std::string& text : context->unread) context->skipped.Remark(kUnreadFiles, text);
  for (const std::unique_ptr<Layout>& layout : layouts) RETURN_IF_ERROR(layout->Check());
  return absl::OkStatus();
}

}  // namespace dalle2
