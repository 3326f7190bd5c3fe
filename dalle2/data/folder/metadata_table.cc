#include "dalle2/data/folder/metadata_table.h"

#include <array>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/data/captions.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;
using Visit = std::function<void(std::string_view, std::string_view)>;

const Strings& FileColumns() {
  static const Strings names = {"file_name", "filename", "file", "image", "image_path", "image_file_name", "path"};
  return names;
}

// "File Name" is file_name.
std::string Plain(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(absl::StripAsciiWhitespace(name)), {{" ", "_"}, {"-", "_"}});
}

std::optional<size_t> FindColumn(const Strings& header, const Strings& names) {
  for (const std::string& name : names) {
    if (const auto found = std::ranges::find(header, Plain(name), Plain); found != header.end())
      return found - header.begin();
  }
  return std::nullopt;
}

absl::Status NoColumn(bool of_files, const DataConfig::Captions& config) {
  if (of_files) return BadInput("it has no file_name. Give that name to the column of the images' files.");
  return BadInput("it has no ", absl::StrJoin(CaptionColumns(config), " or "),
                  ". Set data.captions.column to the column of the captions.");
}

// RFC 4180, with any separator and any line end.
class CsvRows {
 public:
  CsvRows(std::string_view text, char separator) : rest_(text), ends_{separator, '\r', '\n'} {}

  bool done() const { return rest_.empty(); }
  // Where the last row began.
  int64_t line() const { return line_; }

  absl::StatusOr<Strings> Next() {
    line_ = next_line_;
    Strings cells;
    do {
      ASSIGN_OR_RETURN(cells.emplace_back(), Cell());
    } while (absl::ConsumePrefix(&rest_, ends_.substr(0, 1)));
    absl::ConsumePrefix(&rest_, "\r");
    absl::ConsumePrefix(&rest_, "\n");
    ++next_line_;
    return cells;
  }

 private:
  std::string_view TakeUpTo(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  absl::StatusOr<std::string> Cell() {
    TakeUpTo(rest_.find_first_not_of(' '));
    if (!absl::ConsumePrefix(&rest_, "\"")) return std::string(TakeUpTo(rest_.find_first_of(ends_)));
    std::string cell;
    for (;;) {
      cell += TakeUpTo(rest_.find('"'));
      if (!absl::ConsumePrefix(&rest_, "\""))
        return BadInput("a quote is never closed. Close it, and double each quote within a cell.");
      if (!absl::ConsumePrefix(&rest_, "\"")) break;
      cell += '"';
    }
    if (!absl::StripAsciiWhitespace(TakeUpTo(rest_.find_first_of(ends_))).empty()) {
      return BadInput("text follows a closing quote. Quote the whole cell, and double each quote within it.");
    }
    next_line_ += std::ranges::count(cell, '\n');
    return cell;
  }

  std::string_view rest_;
  std::string ends_;
  int64_t line_ = 0;
  int64_t next_line_ = 1;
};

bool IsBlank(std::span<const std::string> cells) {
  return std::ranges::all_of(cells, [](const std::string& cell) { return absl::StripAsciiWhitespace(cell).empty(); });
}

// Reads up to the row that names the columns. A title, or Excel's "sep=;", may come first.
Strings FindHeader(CsvRows& rows) {
  while (!rows.done() && rows.line() < 20) {
    Strings cells = rows.Next().value_or(Strings());
    if (cells.size() > 1 && FindColumn(cells, FileColumns())) return cells;
  }
  return {};
}

absl::Status ReadCsv(std::string_view text, const DataConfig::Captions& config, const Visit& visit) {
  // A row of tags may look like a header. So the separator is the one that gives a header earliest.
  std::array separators = {',', ';', '\t', '|'};
  std::ranges::stable_sort(separators, {}, [&](char separator) {
    CsvRows rows(text, separator);
    return FindHeader(rows).empty() ? INT64_MAX : rows.line();
  });
  for (const char separator : separators) {
    CsvRows rows(text, separator);
    const Strings header = FindHeader(rows);
    if (header.empty()) continue;
    const size_t file = *FindColumn(header, FileColumns());
    const std::optional<size_t> caption = FindColumn(header, CaptionColumns(config));
    if (!caption) return NoColumn(false, config);
    while (!rows.done()) {
      absl::StatusOr<Strings> cells = rows.Next();
      RETURN_IF_ERROR(At(absl::StrCat("line ", rows.line()), cells.status()));
      if (IsBlank(*cells) || *cells == header) continue;
      if (cells->size() > header.size() && !IsBlank(std::span(*cells).subspan(header.size()))) {
        return BadInput("line ", rows.line(), " has ", cells->size(), " cells, and the header has ", header.size(),
                        ". Put quotes around a caption that holds the separator.");
      }
      cells->resize(header.size());
      visit((*cells)[file], absl::StrJoin(SplitLines((*cells)[*caption]), " "));
    }
    return absl::OkStatus();
  }
  return BadInput("no line at its top names the columns. Begin it with: file_name,caption");
}

absl::Status VisitObject(const nlohmann::json& object, const DataConfig::Captions& config, bool& any_caption,
                         const Visit& visit) {
  if (!object.is_object()) return BadInput("it is not an object, {...}.");
  Strings keys;
  for (const auto& entry : object.items()) keys.push_back(entry.key());
  const std::optional<size_t> file = FindColumn(keys, FileColumns());
  if (!file || !object[keys[*file]].is_string()) return NoColumn(true, config);
  const std::optional<std::string> caption = CaptionIn(object, config);
  any_caption = any_caption || caption;
  visit(object[keys[*file]].get_ref<const std::string&>(), caption.value_or(""));
  return absl::OkStatus();
}

absl::Status ReadJsonLines(std::string_view text, const DataConfig::Captions& config, const Visit& visit) {
  bool any_caption = false;
  if (absl::StripLeadingAsciiWhitespace(text).starts_with('[')) {  // One list, as json.dump writes it.
    ASSIGN_OR_RETURN(const nlohmann::json list, ParseShallowJson(text));
    for (size_t i = 0; i < list.size(); ++i)
      RETURN_IF_ERROR(At(absl::StrCat("item ", i + 1), VisitObject(list[i], config, any_caption, visit)));
  } else {
    int64_t number = 0;
    for (std::string_view line : absl::StrSplit(text, absl::StrContains(text, '\n') ? '\n' : '\r')) {
      ++number;
      line = absl::StripSuffix(absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF")), ",");
      if (line.empty()) continue;
      const absl::StatusOr<nlohmann::json> object = ParseShallowJson(line);
      if (!object.ok())
        return BadInput("line ", number, ": ", object.status().message(), ". Write one whole object on each line.");
      RETURN_IF_ERROR(At(absl::StrCat("line ", number), VisitObject(*object, config, any_caption, visit)));
    }
  }
  return any_caption ? absl::OkStatus() : NoColumn(false, config);
}

absl::Status ReadParquet(const Url& url, const DataContext& context, const Visit& visit) {
  ASSIGN_OR_RETURN(const ParquetFile file, ParquetFile::Open(url, context.storage));
  const std::optional<ParquetFile::Column> of_files = file.FindText(FileColumns());
  if (!of_files) return At(url.Shown(), NoColumn(true, context.config.captions()));
  ASSIGN_OR_RETURN(const auto of_captions, FindCaptionColumn(file, /*needed=*/true, context));
  ParquetColumn files(file, *of_files);
  ParquetColumn captions(file, *of_captions);
  const std::string place = url.Shown();
  for (int64_t row = 0; row < file.rows(); ++row) {
    ASSIGN_OR_RETURN(const Strings name, files.Read(row));
    ASSIGN_OR_RETURN(const Strings cell, captions.Read(row));
    visit(name.empty() ? "" : name[0], CaptionInCell(cell, *of_captions, place, context));
  }
  return absl::OkStatus();
}

}  // namespace

bool IsMetadataName(std::string_view name) {
  return std::ranges::any_of(std::array{"metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet"},
                             [&](const char* known) { return absl::EqualsIgnoreCase(name, known); });
}

absl::Status ReadMetadataTable(const Url& url, const DataContext& context, const Visit& visit) {
  const auto with_plain_path = [&](std::string_view file, std::string_view caption) {
    visit(Path(absl::StrReplaceAll(absl::StripAsciiWhitespace(file), {{"\\", "/"}})).lexically_normal().string(),
          caption);
  };
  if (absl::EndsWithIgnoreCase(url.name(), ".parquet")) return ReadParquet(url, context, with_plain_path);
  ASSIGN_OR_RETURN(std::string text, context.storage.Read(url, 0, int64_t{1} << 40));
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xD0\xCF\x11\xE0"))
    return BadInput(url, " is a spreadsheet's own file. Save it as CSV.");
  text = DecodeCaptions(text, url.Shown(), context);
  return At(url.Shown(), (absl::EndsWithIgnoreCase(url.name(), ".jsonl") ? ReadJsonLines : ReadCsv)(
                             text, context.config.captions(), with_plain_path));
}

}  // namespace dalle2
