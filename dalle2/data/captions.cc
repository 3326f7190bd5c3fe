#include "dalle2/data/captions.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/shuffle.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

std::string VaryTags(std::string_view caption, const DataConfig::Captions& config, uint64_t seed) {
  std::vector<std::string_view> tags;
  for (const std::string_view tag : absl::StrSplit(caption, ',', absl::SkipWhitespace()))
    tags.push_back(absl::StripAsciiWhitespace(tag));
  if (tags.empty()) return "";
  if (config.shuffle_tags()) Shuffle(tags, Hash(seed, "order"));
  std::vector<std::string_view> kept;
  for (size_t i = 0; i < tags.size(); ++i) {
    if (UnitInterval(Hash(Hash(seed, "drop"), i)) >= config.tag_drop_prob()) kept.push_back(tags[i]);
  }
  if (kept.empty()) kept.push_back(tags[Hash(seed, "last") % tags.size()]);
  return absl::StrJoin(kept, ", ");
}

}  // namespace

std::vector<std::string> CaptionColumns(const DataConfig::Captions& config) {
  if (config.has_column()) return {config.column()};
  return {"caption", "text", "prompt", "captions", "description", "tags", "title"};
}

std::optional<std::string> CaptionIn(const nlohmann::json& object, const DataConfig::Captions& config) {
  if (!object.is_object()) return std::nullopt;
  for (const std::string& column : CaptionColumns(config)) {
    for (const auto& [key, value] : object.items()) {
      if (!absl::EqualsIgnoreCase(key, column)) continue;
      std::vector<std::string> parts;
      // A single value is a range of one, and null of none.
      for (const nlohmann::json& part : value) {
        if (part.is_string()) parts.push_back(absl::StrJoin(SplitLines(part.get_ref<const std::string&>()), " "));
        if (part.is_number()) parts.push_back(part.dump());
      }
      return absl::StrJoin(parts, column == "tags" ? ", " : "\n");
    }
  }
  return std::nullopt;
}

std::optional<std::string> CaptionInJsonFile(std::string_view text, std::string_view place,
                                             const DataContext& context) {
  absl::StatusOr<nlohmann::json> object = ParseShallowJson(text);
  if (context.config.order_version() == 1 && HasLoneSurrogates(text))
    object = BadInput("it has half of a surrogate pair, and data.order_version is 1");
  if (object.ok()) return CaptionIn(*object, context.config.captions());
  context.skipped.Remark("unreadable .json files",
                         absl::StrCat("the .json of ", place, " gives no caption: ", object.status().message()));
  return std::nullopt;
}

std::string DecodeCaptions(std::string_view bytes, std::string_view place, const DataContext& context) {
  const std::string& encoding = context.config.captions().encoding();
  DecodedText decoded = DecodeText(bytes, encoding);
  // UTF-16 with no byte order mark may be valid UTF-8, but it is full of NULs, which no caption has.
  if (decoded.errors > 0 || absl::StrContains(decoded.text, '\0')) {
    context.skipped.NoteUndecodable(absl::StrCat(place, " has bytes that are not ",
                                                 encoding.empty() ? "UTF-8" : encoding,
                                                 ". Set data.captions.encoding to its encoding, such as windows-1252"));
  }
  return std::move(decoded.text);
}

absl::StatusOr<std::optional<ParquetFile::Column>> FindCaptionColumn(const ParquetFile& file, bool needed,
                                                                     const DataContext& context) {
  const std::vector<std::string> names = CaptionColumns(context.config.captions());
  for (const std::string& name : names) {
    if (std::optional<ParquetFile::Column> text = file.FindText({name})) return text;
    const auto has_name = [&](const ParquetFile::Column& column) { return absl::EqualsIgnoreCase(column.name, name); };
    if (std::ranges::any_of(file.columns(), has_name)) {
      context.skipped.Remark("caption columns that are not understood",
                             absl::StrCat("the column ", name, " of ", file.url(),
                                          " holds neither text nor lists of text, so it gives no captions"));
    }
  }
  if (!needed) return std::nullopt;
  std::vector<std::string> others;
  for (const ParquetFile::Column& column : file.columns()) {
    if (file.FindText({column.name})) others.push_back(column.name);
  }
  return BadInput(file.url(), " has no column of text named ", absl::StrJoin(names, " or "), ". ",
                  others.empty()
                      ? "Add one."
                      : absl::StrCat("Set data.captions.column to one of ", absl::StrJoin(others, ", "), "."));
}

std::string CaptionInCell(const std::vector<std::string>& items, const ParquetFile::Column& column,
                          std::string_view place, const DataContext& context) {
  const auto add_as_one_line = [](std::string* out, const std::string& item) {
    *out += absl::StrJoin(SplitLines(item), " ");
  };
  DecodedText decoded = DecodeText(absl::StrJoin(items, column.name == "tags" ? ", " : "\n", add_as_one_line), "UTF-8");
  if (decoded.errors > 0) {
    context.skipped.NoteUndecodable(absl::StrCat(
        place,
        " has bytes that are not UTF-8. Write the Parquet file again in UTF-8: data.captions.encoding does not apply"));
  }
  return std::move(decoded.text);
}

std::string ChooseCaption(const Record& record, const DataConfig::Captions& config, std::optional<uint64_t> seed) {
  if (!record.caption) return "";
  const std::vector<std::string_view> lines = SplitLines(*record.caption);
  if (lines.empty()) return "";
  const bool one = config.lines() == DataConfig::Captions::by_layout ? record.caption_per_line
                                                                     : config.lines() == DataConfig::Captions::one;
  std::string caption =
      one ? std::string(lines[seed ? Hash(*seed, "line") % lines.size() : 0]) : absl::StrJoin(lines, " ");
  return seed && (config.shuffle_tags() || config.tag_drop_prob() > 0) ? VaryTags(caption, config, *seed) : caption;
}

}  // namespace dalle2
