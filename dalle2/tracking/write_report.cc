#include "dalle2/tracking/write_report.h"

#include "dalle2/base/status.h"
#include "dalle2/tracking/comparison.h"
#include "dalle2/tracking/find_runs.h"
#include "dalle2/tracking/report.h"

namespace dalle2 {
namespace {

absl::StatusOr<std::string> PageOf(const std::vector<Path>& folders) {
  if (folders.size() > 1 || IsRecipeFolder(folders[0])) {
    ASSIGN_OR_RETURN(const std::vector<Path> runs, FindRuns(folders));
    return ComparisonHtml(runs);
  }
  Report report(folders[0]);
  RETURN_IF_ERROR(ReadAllMetrics(folders[0], [&](const LoggedStep& logged) { report.Add(logged); }));
  return report.Html();
}

}  // namespace

absl::StatusOr<Path> WriteReport(const std::string& list, const Path& out) {
  ASSIGN_OR_RETURN(const std::vector<Path> folders, SplitFolders(list));
  ASSIGN_OR_RETURN(const std::string html, PageOf(folders));
  Path file = out.empty() ? folders[0] / (folders.size() == 1 ? "report.html" : "comparison.html") : out;
  RETURN_IF_ERROR(WriteFileAtomically(file, html));
  return file;
}

}  // namespace dalle2
