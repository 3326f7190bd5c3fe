// Finds the version of the Python trainer that saved a file: from the user's flag, else from the file's stamp, else by
// trying each version's parameter names and shapes on it.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/families/python_format.h"

namespace dalle2 {

struct VersionClues {
  std::string stamp;  // May be empty.
  std::optional<Version> saved_by;
  std::optional<Version> presumed;  // Taken, with a note, if the file leaves the mathematics open.
};

// Reads the file with one version's names and mathematics, or says what does not fit.
using ReadAsVersion = std::function<absl::StatusOr<ImportedRuns>(const Version&)>;

// The first stage's notes say how the version was found, unless the stamp gave it.
absl::StatusOr<ImportedRuns> ReadAsSaved(const Versions& versions, const VersionClues& clues,
                                         const ReadAsVersion& read_as);

// An error if files of that version are not imported.
absl::Status CheckKnown(const Versions& versions, const Version& version);

}  // namespace dalle2
