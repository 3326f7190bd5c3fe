#include "dalle2/conversion/saved_by.h"

#include <set>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/config/differences.h"

namespace dalle2 {
namespace {

// A stretch of versions whose names and shapes the file has.
struct Fit {
  size_t stretch;  // Its place in Versions::starts.
  ImportedRuns runs;
};

ImportedRuns WithNote(ImportedRuns runs, const std::string& note) {
  std::vector<std::string>& notes = runs.stages[0].imported.notes;
  notes.insert(notes.begin(), note);
  return runs;
}

size_t CountNotes(const ImportedRuns& runs) {
  size_t count = 0;
  for (const ImportedStage& stage : runs.stages) count += stage.imported.notes.size();
  return count;
}

size_t StretchOf(const Versions& versions, const Version& version) {
  return std::ranges::upper_bound(versions.starts, version) - versions.starts.begin() - 1;
}

// Such as "DALLE2-pytorch from 0.23.0 to before 1.9.0".
std::string RangeOf(const Versions& versions, const std::vector<Fit>& fits) {
  const size_t after = fits.back().stretch + 1;
  const std::string end =
      after == versions.starts.size() ? versions.newest.ToString() : "before " + versions.starts[after].ToString();
  return absl::StrCat(versions.project, " from ", versions.starts[fits.front().stretch].ToString(), " to ", end);
}

// The keys in which the fits' configs differ: those for sampling, or the others.
std::set<std::string> OpenKeys(const std::vector<Fit>& fits, bool for_sampling) {
  std::set<std::string> keys;
  for (const Fit& fit : fits) {
    for (size_t i = 0; i < fit.runs.stages.size(); ++i) {
      for (const Difference& difference : Differences(fits[0].runs.stages[i].config, fit.runs.stages[i].config)) {
        if (difference.may_change == for_sampling) keys.insert(difference.key);
      }
    }
  }
  return keys;
}

absl::StatusOr<ImportedRuns> ReadByKeys(const Versions& versions, const std::optional<Version>& presumed,
                                        const ReadAsVersion& read_as) {
  std::vector<Fit> fits;
  Version nearest = versions.newest;  // The one whose error says the most.
  for (size_t stretch = 0; stretch < versions.starts.size(); ++stretch) {
    absl::StatusOr<ImportedRuns> runs = read_as(versions.starts[stretch]);
    if (NamesFit(runs.status())) nearest = versions.starts[stretch];
    if (runs.ok()) fits.push_back({stretch, *std::move(runs)});
  }
  if (fits.empty()) {
    return BadInput("it names no version, and fits none of ", versions.project, "'s. Read as ", nearest.ToString(),
                    ", ", read_as(nearest).status().message());
  }
  const auto fit_of = [&](const Version& version) {
    return std::ranges::find(fits, StretchOf(versions, version), &Fit::stretch);
  };
  // A version that would ignore more of the config's keys than the newest that fits is not the likely one.
  const auto is_plausible = [&](const Version& version) {
    return fit_of(version) != fits.end() && CountNotes(fit_of(version)->runs) <= CountNotes(fits.back().runs);
  };
  Version likely = versions.starts[fits.back().stretch];
  if (is_plausible(versions.likely)) likely = versions.likely;
  if (is_plausible(versions.newest)) likely = versions.newest;
  if (presumed && fit_of(*presumed) != fits.end()) likely = *presumed;
  const std::string found = absl::StrCat("it names no version, and has the parameters of ", RangeOf(versions, fits));
  std::set<std::string> open = OpenKeys(fits, /*for_sampling=*/false);
  // Scripts import bare files of the newest version with no flag, and must go on working.
  if (!open.empty() && likely != presumed && likely != versions.newest) {
    return BadInput(found, ". Those versions compute different things with them (", absl::StrJoin(open, ", "),
                    "). Name the one that trained it. It is likely --saved_by=", likely.ToString(), ".");
  }
  open.merge(OpenKeys(fits, /*for_sampling=*/true));
  const std::string note =
      open.empty() ? absl::StrCat(found, ", which all compute the same.")
                   : absl::StrCat(found, ", which differ in ", absl::StrJoin(open, ", "), ". It is read as ",
                                  likely.ToString(), likely == presumed ? ", which the other files name" : "",
                                  ". If another trained it, import it again with --saved_by=VERSION.");
  return WithNote(std::move(fit_of(likely)->runs), note);
}

}  // namespace

absl::Status CheckKnown(const Versions& versions, const Version& version) {
  if (version >= versions.starts.front() && version <= versions.newest) return absl::OkStatus();
  const bool is_old = version < versions.starts.front();
  const std::string nearest = (is_old ? versions.starts.front() : versions.newest).ToString();
  return BadInput("it was saved by ", versions.project, " '", version.ToString(), "', and only ",
                  versions.starts.front().ToString(), " to ", versions.newest.ToString(),
                  " are known to compute what we do. --saved_by=", nearest,
                  " reads it as that version, if its parameters fit. Then compare its samples with Python's. If "
                  "another trainer saved it, give that trainer's config.");
}

absl::StatusOr<ImportedRuns> ReadAsSaved(const Versions& versions, const VersionClues& clues,
                                         const ReadAsVersion& read_as) {
  if (!clues.saved_by && clues.stamp.empty()) return ReadByKeys(versions, clues.presumed, read_as);
  const std::optional<Version> stamp = Version::Parse(clues.stamp);
  if (!clues.saved_by && !stamp)
    return BadInput("its version, '", clues.stamp, "', is none of ", versions.project, "'s. Give --saved_by=VERSION.");
  const Version version = clues.saved_by ? *clues.saved_by : *stamp;
  RETURN_IF_ERROR(CheckKnown(versions, version));
  absl::StatusOr<ImportedRuns> runs = read_as(version);
  if (!runs.ok()) {
    const std::string doubt = stamp ? absl::StrCat(" Or leave --saved_by out: the file names ", clues.stamp, ".")
                                    : " Or --saved_by is wrong: without it, the importer says which versions fit.";
    return BadInput("read as ", versions.project, " ", version.ToString(), ", ", runs.status().message(),
                    stamp == version ? "" : doubt);
  }
  if (clues.stamp.empty() || stamp == version) return runs;
  return WithNote(*std::move(runs), absl::StrCat("it names version ", clues.stamp, ", and is read as ",
                                                 version.ToString(), ", as --saved_by says."));
}

}  // namespace dalle2
