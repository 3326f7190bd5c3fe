#include "dalle2/encoders/stored_outputs.h"

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/collection.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/metrics/feature_extractor.h"

namespace dalle2 {

bool StoresLatents(const DataConfig& data) {
  return std::ranges::none_of(SourcesOf(data), [](const auto& source) { return source.latents_url().empty(); });
}

bool StoresText(const DataConfig& data) {
  return std::ranges::none_of(SourcesOf(data), [](const auto& source) { return source.text_embeddings_url().empty(); });
}

bool GeneratesWhileTraining(const Config& config) {
  return config.grid().pictures() > 0 || !config.grid().prompts().empty() ||
         !ConfiguredScores(config.evaluate()).empty();
}

uint64_t StampOfModel(const std::string& name) {
  uint64_t stamp = 0;
  // A pipeline of diffusers has a folder for each part.
  for (const char* part : {"", "vae", "text_encoder", "tokenizer"}) {
    const Path folder = Path(name) / part;
    std::vector<std::string> files = ListFolder(folder).value_or(std::vector<std::string>());
    std::ranges::sort(files);
    for (const std::string& file : files) {
      if (IsFolder(folder / file)) continue;
      const FileInfo info = Storage().Stat(Url(folder / file)).value_or(std::nullopt).value_or(FileInfo());
      stamp = Hash(Hash(Hash(stamp, file), info.bytes), info.stamp);
    }
  }
  return stamp;
}

bool IsRecordedModel(const std::string& name, const FrozenModel& recorded) {
  const auto normal = [](const std::string& path) {
    return std::filesystem::absolute(Path(path) / "").lexically_normal();
  };
  if (normal(name) != normal(recorded.source())) return false;
  return !Exists(name) || (recorded.stamp() != 0 && StampOfModel(name) == recorded.stamp());
}

absl::StatusOr<at::Tensor> ReadEmptyCaption(const DataContext& context, int64_t width) {
  const std::string typed = SourcesOf(context.config)[0].text_embeddings_url();
  if (typed.empty()) return at::Tensor();
  ASSIGN_OR_RETURN(const Url folder, Url::Parse(typed));
  const Url file = folder / kEmptyCaptionFile;
  ASSIGN_OR_RETURN(const bool exists, context.storage.Has(file));
  if (!exists) return at::Tensor();
  ASSIGN_OR_RETURN(const std::string bytes, context.storage.Read(file, 0, 1 << 24));
  const absl::StatusOr<NpyArray> array = DecodeNpy(bytes);
  if (!array.ok() || std::ssize(array->values) != width)
    return BadInput(file, " is damaged. Run `dalle2 embed` again, which writes it anew.");
  return at::tensor(array->values).view({1, width});
}

}  // namespace dalle2
