// From what a file holds to the caption that a model sees.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dalle2/data/layout.h"
#include "dalle2/io/formats/parquet.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

// The names that a caption's column or field may have, best first.
std::vector<std::string> CaptionColumns(const DataConfig::Captions& config);

// The caption in a JSON object. A list of tags is joined by commas, and any other list gives a caption on each line.
std::optional<std::string> CaptionIn(const nlohmann::json& object, const DataConfig::Captions& config);

// The same for the text of a file. It remarks on one that is not JSON.
std::optional<std::string> CaptionInJsonFile(std::string_view text, std::string_view place, const DataContext& context);

// Decodes a caption file or a table in data.captions.encoding. If some bytes do not decode, the text is still returned,
// and `place` is noted in the context's log.
std::string DecodeCaptions(std::string_view bytes, std::string_view place, const DataContext& context);

// The best of CaptionColumns that holds text. It remarks on a better one that does not. If there is none and one is
// `needed`, that is an error.
absl::StatusOr<std::optional<ParquetFile::Column>> FindCaptionColumn(const ParquetFile& file, bool needed,
                                                                     const DataContext& context);

// As CaptionIn, for a cell of that column. Parquet files are UTF-8, whatever the config says.
std::string CaptionInCell(const std::vector<std::string>& items, const ParquetFile::Column& column,
                          std::string_view place, const DataContext& context);

// One line of text. With a seed it draws a line, and shuffles and drops tags, as the config says.
std::string ChooseCaption(const Record& record, const DataConfig::Captions& config, std::optional<uint64_t> seed);

}  // namespace dalle2
