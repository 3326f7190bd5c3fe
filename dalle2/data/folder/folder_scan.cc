#include "dalle2/data/folder/folder_scan.h"

#include <sys/stat.h>

#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/folder/metadata_table.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Picture = FolderScan::Picture;

struct CaptionFile {
  uint64_t key;
  uint64_t name;
  uint32_t folder;
};

// Files that may be data, by their extension in lower case.
struct UnreadFiles {
  int64_t count = 0;
  std::string example;
};
using UnreadByExtension = std::map<std::string, UnreadFiles>;

// Names end in a zero byte.
struct Listing {
  uint64_t stamp = 0;
  std::string pictures;
  std::string captions;
  std::vector<std::string> tables;
  std::vector<std::string> folders;
  UnreadByExtension unread;
  bool is_dump = false;    // `inspect --dump` wrote this folder.
  bool is_output = false;  // A run or a recipe writes into this folder.
};

// What comes with images and is no data of its own.
bool IsSideFile(std::string_view name, std::string_view extension) {
  constexpr std::array kExtensions = {"",    "db", "ini", "json",      "log", "md",   "npy",
                                      "out", "py", "sh",  "textproto", "xmp", "yaml", "yml"};
  // img2dataset writes 00000.parquet beside the folder 00000.
  return std::ranges::count(kExtensions, extension) > 0 || (extension == "parquet" && absl::ascii_isdigit(name[0]));
}

std::string_view Stem(std::string_view name) { return name.substr(0, name.rfind('.')); }

// Captions may be in a folder like that of the images, such as tags/ beside imgs/.
std::string WithoutRoles(std::string_view folder) {
  constexpr std::array kRoles = {"imgs", "images", "img", "tags", "captions", "texts", "txt"};
  std::vector<std::string> parts = absl::StrSplit(folder, '/');
  std::erase_if(parts,
                [&](const std::string& part) { return std::ranges::count(kRoles, absl::AsciiStrToLower(part)) > 0; });
  return absl::StrJoin(parts, "/");
}

class Scanner {
 public:
  Scanner(const Url& root, const DataContext& context) : root_(root), context_(context) {}

  absl::StatusOr<FolderScan> Run() && {
    scan_.watched.push_back({scan_.Add(""), 0});
    IsNew("");
    // In rounds, so that the result does not depend on the threads.
    for (size_t begin = 0; begin < scan_.watched.size();) {
      std::vector<Listing> listings(std::min<size_t>(scan_.watched.size() - begin, 256));
      RETURN_IF_ERROR(ForEachInParallel(std::ssize(listings), kWaitingThreads,
                                        [&](int64_t i) { return List(root_ / Folder(begin + i), listings[i]); }));
      for (Listing& listing : listings) Take(std::move(listing), begin++);
    }
    PairByName([](std::string_view folder) { return std::string(folder); }, false);
    PairByName(WithoutRoles, true);
    PairByName([](std::string_view) { return std::string(); }, true);
    if (!captions_.empty()) {
      const CaptionFile& first = captions_[0];
      const std::string example = absl::StrCat(Folder(first.folder), scan_.At(first.name));
      scan_.unread.push_back(scan_.Add(absl::StrCat(WithCommas(std::ssize(captions_)), " caption files, such as ",
                                                    example, ", belong to no image")));
    }
    captions_ = {};
    RETURN_IF_ERROR(ReadTables());
    if (context_.config.order_version() > 1) LeaveOutWhatTablesOmit();
    RETURN_IF_ERROR(NoteUnread());
    std::ranges::sort(scan_.pictures, {},
                      [](const Picture& picture) { return std::pair(picture.place, picture.folder); });
    return std::move(scan_);
  }

 private:
  std::string_view Folder(size_t index) const { return scan_.At(scan_.watched[index].path); }

  // Links may lead to a folder twice, or in a circle.
  bool IsNew(const std::string& folder) {
    struct stat status = {};
    return !root_.is_local() || stat((root_ / folder).text().c_str(), &status) != 0 ||
           seen_.emplace(status.st_dev, status.st_ino).second;
  }

  bool IsCaptionExtension(std::string_view extension) const {
    const std::string& chosen = context_.config.captions().extension();
    if (!chosen.empty()) return absl::EqualsIgnoreCase(extension, absl::StripPrefix(chosen, "."));
    return absl::EqualsIgnoreCase(extension, "txt") || absl::EqualsIgnoreCase(extension, "caption");
  }

  absl::Status List(const Url& folder, Listing& listing) const {
    listing.stamp = StampOf(folder);
    const auto visit = [&](std::string_view name, bool is_folder) {
      if (name == ".dump") listing.is_dump = true;
      if (name == "resolved_config.textproto" || name == "recipe.textproto") listing.is_output = true;
      if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir") return true;
      const std::string_view extension = name.substr(std::min(Stem(name).size() + 1, name.size()));
      if (is_folder) {
        listing.folders.emplace_back(name);
      } else if (context_.ReadsAsImage(extension)) {
        listing.pictures.append(name).push_back(0);
      } else if (IsCaptionExtension(extension)) {
        listing.captions.append(name).push_back(0);
      } else if (IsMetadataName(name)) {
        listing.tables.emplace_back(name);
      } else if (const std::string lower = absl::AsciiStrToLower(extension); !IsSideFile(name, lower)) {
        UnreadFiles& files = listing.unread[IsTarName(name) ? "tar" : lower];
        if (files.count++ == 0 || name < files.example) files.example = name;
      }
      return true;
    };
    if (folder.is_local()) return VisitFolder(folder.text(), visit);
    ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, context_.storage.List(folder));
    for (const FolderEntry& entry : entries) visit(entry.name, entry.is_folder);
    return absl::OkStatus();
  }

  void Take(Listing listing, uint32_t folder) {
    const std::string path(Folder(folder));
    const uint64_t path_hash = Hash(0, path);
    scan_.watched[folder].stamp = listing.stamp;
    if (listing.is_dump && folder > 0 && context_.config.order_version() > 1) return;
    if (listing.is_output && context_.config.order_version() > 1) {
      // A run's grids must not become its data.
      std::erase_if(listing.folders, [](const std::string& name) {
        return name == "samples" || name == "wandb" || name == "checkpoints" || name == "best" || name == "tensorboard";
      });
      listing.unread.clear();
    }
    for (const auto& [extension, files] : listing.unread) {
      UnreadFiles& all = unread_[extension];
      if (all.count == 0) all.example = path + files.example;
      all.count += files.count;
    }
    for (const std::string_view name : absl::StrSplit(listing.pictures, '\0', absl::SkipEmpty())) {
      scan_.pictures.push_back({.place = SplitPlace(Hash(path_hash, name)), .name = scan_.Add(name), .folder = folder});
    }
    for (const std::string_view name : absl::StrSplit(listing.captions, '\0', absl::SkipEmpty()))
      captions_.push_back({0, scan_.Add(name), folder});
    if (listing.tables.size() > 1) std::ranges::sort(listing.tables);
    for (const std::string& name : listing.tables) tables_.emplace_back(path, name);
    std::ranges::sort(listing.folders);
    for (const std::string& name : listing.folders) {
      if (const std::string child = absl::StrCat(path, name, "/"); IsNew(child))
        scan_.watched.push_back({scan_.Add(child), 0});
    }
  }

  // Pairs images and captions that are still alone, if they have one stem and their folders have one `group`.
  void PairByName(const std::function<std::string(std::string_view)>& group, bool only_unique) {
    if (captions_.empty()) return;
    std::vector<uint64_t> groups(scan_.watched.size());
    for (size_t i = 0; i < groups.size(); ++i) groups[i] = Hash(0, group(Folder(i)));
    for (CaptionFile& caption : captions_) caption.key = Hash(groups[caption.folder], Stem(scan_.At(caption.name)));
    std::ranges::sort(captions_, [this](const CaptionFile& a, const CaptionFile& b) {
      return a.key != b.key ? a.key < b.key : scan_.At(a.name) > scan_.At(b.name);
    });
    const auto find = [&](const Picture& picture) -> int64_t {
      if (picture.caption != FolderScan::kNone) return -1;
      // a.txt, or else a.jpg.txt.
      for (const std::string_view stem : {Stem(scan_.At(picture.name)), scan_.At(picture.name)}) {
        const auto found =
            std::ranges::equal_range(captions_, Hash(groups[picture.folder], stem), {}, &CaptionFile::key);
        if (only_unique ? found.size() == 1 : !found.empty()) return found.begin() - captions_.begin();
      }
      return -1;
    };
    // Images of one stem in several folders cannot all be meant.
    std::vector<uint32_t> claimant(captions_.size(), UINT32_MAX);
    std::vector<bool> disputed(captions_.size());
    for (const Picture& picture : scan_.pictures) {
      const int64_t index = only_unique ? find(picture) : -1;
      if (index < 0) continue;
      if (claimant[index] != UINT32_MAX && claimant[index] != picture.folder) disputed[index] = true;
      claimant[index] = picture.folder;
    }
    std::vector<bool> used(captions_.size());
    for (Picture& picture : scan_.pictures) {
      const int64_t index = find(picture);
      if (index < 0 || disputed[index]) continue;
      picture.caption = captions_[index].name;
      picture.caption_folder = captions_[index].folder;
      used[index] = true;
    }
    std::erase_if(captions_,
                  [&, first = captions_.data()](const CaptionFile& caption) { return used[&caption - first]; });
  }

  absl::Status ReadTables() {
    if (tables_.empty()) return absl::OkStatus();
    std::vector<std::pair<uint64_t, size_t>> by_path(scan_.pictures.size());
    for (size_t i = 0; i < by_path.size(); ++i)
      by_path[i] = {PathKey(absl::StrCat(Folder(scan_.pictures[i].folder), scan_.At(scan_.pictures[i].name))), i};
    std::ranges::sort(by_path);
    for (const auto& [folder, name] : tables_) {
      const Url table = root_ / folder / name;
      scan_.watched.push_back({scan_.Add(folder + name), StampOf(table)});
      const size_t unmatched_before = scan_.unmatched.size();
      bool any_matched = false;
      const auto add_row = [&](std::string_view file, std::string_view caption) {
        const uint64_t key = PathKey(Path(absl::StrCat(folder, file)).lexically_normal().string());
        const auto found = std::ranges::lower_bound(by_path, std::pair<uint64_t, size_t>(key, 0));
        if (found == by_path.end() || found->first != key)
          return scan_.unmatched.push_back(scan_.Add(absl::StrCat("'", file, "' in ", folder, name)));
        Picture& picture = scan_.pictures[found->second];
        // Each row of an image is one of its captions.
        const bool again = picture.caption_folder == FolderScan::kInTable;
        const std::string joined = absl::StrCat(again ? scan_.At(picture.caption) : "", again ? "\n" : "", caption);
        if (!again || std::ssize(joined) <= kLongestCaption)
          picture.caption = scan_.Add(std::string_view(joined).substr(0, kLongestCaption + 1));
        picture.caption_folder = FolderScan::kInTable;
        any_matched = true;
      };
      ASSIGN_OR_RETURN(const bool has_captions, ReadMetadataTable(table, context_, add_row));
      if (has_captions) captioned_folders_.push_back(folder);
      if (!any_matched && scan_.unmatched.size() > unmatched_before) {
        return BadInput("no row of ", table, " names an image that is there, such as ",
                        scan_.At(scan_.unmatched[unmatched_before]),
                        ". Give each file's path from the table's folder, with its extension.");
      }
    }
    return absl::OkStatus();
  }

  // As in Hugging Face's `imagefolder`, a table lists the samples below it. Other images there are masks, edge maps or
  // the like.
  void LeaveOutWhatTablesOmit() {
    std::vector<bool> is_below_table(scan_.watched.size());
    for (size_t i = 0; i < is_below_table.size(); ++i)
      is_below_table[i] =
          std::ranges::any_of(captioned_folders_, [&](const auto& folder) { return Folder(i).starts_with(folder); });
    std::string example;
    const size_t count = std::erase_if(scan_.pictures, [&](const Picture& picture) {
      if (picture.caption != FolderScan::kNone || !is_below_table[picture.folder]) return false;
      if (example.empty()) example = absl::StrCat(Folder(picture.folder), scan_.At(picture.name));
      return true;
    });
    if (count == 0) return;
    scan_.unread.push_back(
        scan_.Add(absl::StrCat(WithCommas(static_cast<int64_t>(count)), " images, such as ", example,
                               ", are left out: they have no row in the metadata table, and no caption file")));
  }

  absl::Status NoteUnread() {
    if (const auto tars = unread_.find("tar"); tars != unread_.end() &&
                                               tars->second.count >= std::ssize(scan_.pictures) &&
                                               context_.config.order_version() > 1) {
      return BadInput("data.url: ", root_, " has its shards in folders below it, such as ", tars->second.example,
                      ". Give such a folder, or a pattern such as DIR/*/*.tar.");
    }
    for (const auto& [extension, files] : unread_) {
      scan_.unread.push_back(scan_.Add(absl::StrCat(WithCommas(files.count), " .", extension, " files, such as ",
                                                    files.example, ", are not read in a folder of images")));
    }
    return absl::OkStatus();
  }

  const Url& root_;
  const DataContext& context_;
  FolderScan scan_;
  std::vector<CaptionFile> captions_;
  UnreadByExtension unread_;
  std::vector<std::pair<std::string, std::string>> tables_;  // Folder and name.
  std::vector<std::string> captioned_folders_;               // Of the tables that have captions.
  std::set<std::pair<dev_t, ino_t>> seen_;
};

}  // namespace

uint64_t FolderScan::Add(std::string_view name) {
  const size_t offset = text.size();
  text.append(name).push_back(0);
  std::replace(text.begin() + offset, text.end() - 1, '\0', ' ');
  return offset;
}

uint64_t PathKey(std::string_view path) {
  return Hash(0, std::ranges::all_of(path, absl::ascii_isascii) ? std::string(path) : Composed(path));
}

uint64_t StampOf(const Url& url) {
  struct stat status = {};
  if (!url.is_local() || stat(url.text().c_str(), &status) != 0) return 0;
  // A second change within one tick of the file system's clock would leave the same time.
  const timespec& time = status.st_mtim;
  const double age = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count() -
                     static_cast<double>(time.tv_sec) - 1e-9 * static_cast<double>(time.tv_nsec);
  if (std::abs(age) < (time.tv_nsec == 0 ? 2 : 0.02)) return 0;
  return Hash(Hash(Hash(time.tv_sec, time.tv_nsec), status.st_size), status.st_ino) | 1;
}

absl::StatusOr<FolderScan> ScanFolder(const Url& root, const DataContext& context) {
  return Scanner(root, context).Run();
}

}  // namespace dalle2
