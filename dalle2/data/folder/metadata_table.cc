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
#include "dalle2/data/metadata_files.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

struct Row {
  std::string file;
  std::optional<std::string> caption;  // Nothing if the row has no such column.
  // Few callers need the other fields, so they are read on request.
  std::function<absl::StatusOr<SampleMetadata>()> read_fields;
};
using Visit = std::function<absl::Status(Row)>;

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

// RFC 4180, with any separator and any line end. Arrow's reader does not fit hand-written tables: it takes every row
// after an unclosed quote as one caption, with no error, and it refuses a short row or a space before a quote.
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
    while (!rows.done()) {
      absl::StatusOr<Strings> cells = rows.Next();
      RETURN_IF_ERROR(At(absl::StrCat("line ", rows.line()), cells.status()));
      if (IsBlank(*cells) || *cells == header) continue;
      if (cells->size() > header.size() && !IsBlank(std::span(*cells).subspan(header.size()))) {
        return BadInput("line ", rows.line(), " has ", cells->size(), " cells, and the header has ", header.size(),
                        ". Put quotes around a caption that holds the separator.");
      }
      cells->resize(header.size());
      const auto read_fields = [&] {
        SampleMetadata metadata;
        for (size_t i = 0; i < header.size(); ++i) {
          if (i != file && i != caption) metadata.Add(header[i], (*cells)[i]);
        }
        return metadata;
      };
      Row row = {.file = (*cells)[file], .read_fields = read_fields};
      if (caption) row.caption = absl::StrJoin(SplitLines((*cells)[*caption]), " ");
      RETURN_IF_ERROR(visit(std::move(row)));
    }
    return absl::OkStatus();
  }
  return BadInput("no line at its top names the columns. Begin it with: file_name,caption");
}

absl::Status VisitObject(const nlohmann::json& object, const DataConfig::Captions& config, const Visit& visit) {
  if (!object.is_object()) return BadInput("it is not an object, {...}.");
  Strings keys;
  for (const auto& entry : object.items()) keys.push_back(entry.key());
  const std::optional<size_t> file = FindColumn(keys, FileColumns());
  if (!file || !object[keys[*file]].is_string()) return NoColumn(true, config);
  const auto read_fields = [&] {
    nlohmann::json others = object;
    others.erase(keys[*file]);
    SampleMetadata metadata;
    AddJsonFields(others, config, metadata);
    return metadata;
  };
  return visit({object[keys[*file]].get<std::string>(), CaptionIn(object, config), read_fields});
}

absl::Status ReadJsonLines(std::string_view text, const DataConfig::Captions& config, const Visit& visit) {
  if (absl::StripLeadingAsciiWhitespace(text).starts_with('[')) {  // One list, as json.dump writes it.
    ASSIGN_OR_RETURN(const nlohmann::json list, ParseShallowJson(text));
    for (size_t i = 0; i < list.size(); ++i)
      RETURN_IF_ERROR(At(absl::StrCat("item ", i + 1), VisitObject(list[i], config, visit)));
  } else {
    int64_t number = 0;
    for (std::string_view line : absl::StrSplit(text, absl::StrContains(text, '\n') ? '\n' : '\r')) {
      ++number;
      line = absl::StripSuffix(absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF")), ",");
      if (line.empty()) continue;
      const absl::StatusOr<nlohmann::json> object = ParseShallowJson(line);
      if (!object.ok())
        return BadInput("line ", number, ": ", object.status().message(), ". Write one whole object on each line.");
      RETURN_IF_ERROR(At(absl::StrCat("line ", number), VisitObject(*object, config, visit)));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadParquet(const Url& url, const DataContext& context, const Visit& visit) {
  ASSIGN_OR_RETURN(const ParquetFile file, ParquetFile::Open(url, context.storage));
  const std::optional<ParquetFile::Column> of_files = file.FindText(FileColumns());
  if (!of_files) return At(url.Shown(), NoColumn(true, context.config.captions()));
  const auto is_other_text = [&](const ParquetFile::Column& column) {
    return column.index != of_files->index && column.kind != ParquetFile::Column::Kind::kNumber;
  };
  const bool needs_captions = std::ranges::any_of(file.columns(), is_other_text);
  ASSIGN_OR_RETURN(const auto of_captions, FindCaptionColumn(file, needs_captions, context));
  ParquetColumn files(file, *of_files);
  std::optional<ParquetColumn> captions;
  if (of_captions) captions.emplace(file, *of_captions);
  Strings others;
  for (const ParquetFile::Column& column : file.columns()) {
    if (column.index != of_files->index && !IsCaptionField(column.name, context.config.captions()))
      others.push_back(column.name);
  }
  ParquetFields fields = ParquetFields::Named(file, others);
  const std::string place = url.Shown();
  for (int64_t number = 0; number < file.rows(); ++number) {
    ASSIGN_OR_RETURN(const Strings name, files.Read(number));
    Row row = {.file = name.empty() ? "" : name[0], .read_fields = [&] { return fields.Read(number); }};
    if (captions) {
      ASSIGN_OR_RETURN(const Strings cell, captions->Read(number));
      row.caption = CaptionInCell(cell, *of_captions, place, context);
    }
    RETURN_IF_ERROR(visit(std::move(row)));
  }
  return absl::OkStatus();
}

absl::Status ReadRows(const Url& url, const DataContext& context, const Visit& visit) {
  const auto with_plain_path = [&](Row row) {
    row.file = Path(absl::StrReplaceAll(absl::StripAsciiWhitespace(row.file), {{"\\", "/"}})).lexically_normal();
    return visit(std::move(row));
  };
  if (absl::EndsWithIgnoreCase(url.name(), ".parquet")) return ReadParquet(url, context, with_plain_path);
  ASSIGN_OR_RETURN(std::string text, context.storage.Read(url, 0, int64_t{1} << 40));
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xD0\xCF\x11\xE0"))
    return BadInput(url, " is a spreadsheet's own file. Save it as CSV.");
  text = DecodeCaptions(text, url.Shown(), context);
  const auto read = absl::EndsWithIgnoreCase(url.name(), ".jsonl") ? ReadJsonLines : ReadCsv;
  return At(url.Shown(), read(text, context.config.captions(), with_plain_path));
}

}  // namespace

bool IsMetadataName(std::string_view name) {
  return std::ranges::any_of(std::array{"metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet"},
                             [&](const char* known) { return absl::EqualsIgnoreCase(name, known); });
}

absl::StatusOr<bool> ReadMetadataTable(const Url& url, const DataContext& context,
                                       const std::function<void(std::string_view, std::string_view)>& visit) {
  bool has_captions = false;
  // Of the rows before the first that has a caption.
  Strings waiting;
  bool has_numbers = false;
  bool has_text = false;
  RETURN_IF_ERROR(ReadRows(url, context, [&](const Row& row) -> absl::Status {
    has_captions = has_captions || row.caption;
    if (has_captions) {
      for (const std::string& file : std::exchange(waiting, {})) visit(file, "");
      visit(row.file, row.caption.value_or(""));
      return absl::OkStatus();
    }
    waiting.push_back(row.file);
    ASSIGN_OR_RETURN(const SampleMetadata metadata, row.read_fields());
    for (const auto& [name, value] : metadata.fields) {
      const bool is_number = ParseNumber(value).has_value();
      has_numbers = has_numbers || is_number;
      has_text = has_text || !is_number;
    }
    return absl::OkStatus();
  }));
  // Text in another column may well be the captions.
  const DataConfig::Captions& config = context.config.captions();
  if (!has_captions && !waiting.empty() && (has_text || !has_numbers || config.has_column()))
    return At(url.Shown(), NoColumn(false, config));
  return has_captions || waiting.empty();
}

absl::Status ReadMetadataFields(const Url& url, const DataContext& context,
                                const std::function<void(std::string_view, const SampleMetadata&)>& visit) {
  return ReadRows(url, context, [&](const Row& row) -> absl::Status {
    ASSIGN_OR_RETURN(const SampleMetadata metadata, row.read_fields());
    visit(row.file, metadata);
    return absl::OkStatus();
  });
}

}  // namespace dalle2
