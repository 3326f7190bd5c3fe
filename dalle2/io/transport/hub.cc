#include "dalle2/io/transport/hub.h"

#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/io/transport/hub_transport.h"
#include "dalle2/io/transport/storage.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;
// A model works without this file, but with another mean and deviation of the pixels.
constexpr std::string_view kPreprocessor = "preprocessor_config.json";

struct HubFile {
  int64_t bytes;
  std::string digest;  // SHA-256 for a large file. Otherwise Git's SHA-1.
};

struct Listing {
  std::string commit;
  std::string revision;  // How requests name it.
  std::map<std::string, HubFile> files;
};

// These become names in the cache.
bool IsHex(std::string_view text) { return !text.empty() && std::ranges::all_of(text, absl::ascii_isxdigit); }

// At `commit`, or at the newest if that is empty.
absl::StatusOr<Listing> ListModel(const Storage& storage, const Url& api, const std::string& commit) {
  ASSIGN_OR_RETURN(const std::string text, storage.Read(api, 0, 16 * kBlockBytes));
  const nlohmann::json about = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const std::string newest = about.contains("sha") && about["sha"].is_string() ? about["sha"].get<std::string>() : "";
  if (!IsHex(newest)) return BadInput(api, " did not answer as the hub does. Check HF_ENDPOINT and any proxy.");
  Listing listing = commit.empty() || commit == newest ? Listing{newest, "main", {}} : Listing{commit, commit, {}};
  absl::StatusOr<std::vector<HubEntry>> tree;
  const Url tree_url = api / "tree" / listing.revision;
  RETURN_IF_ERROR(
      storage.Retry(api, [&] { return (tree = GetHubTree(tree_url, storage.options().request)).status(); }));
  for (const HubEntry& entry : *tree) {
    if (!entry.is_folder && IsHex(entry.digest)) listing.files[entry.path] = {entry.bytes, entry.digest};
  }
  return listing;
}

absl::StatusOr<std::string> Digest(const Path& path, const HubFile& file) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const bool git = file.digest.size() == 40;
  EVP_DigestInit(context.get(), git ? EVP_sha1() : EVP_sha256());
  std::string block = git ? absl::StrCat("blob ", file.bytes) + '\0' : "";
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, Storage().Open(Url(path)));
  do {
    EVP_DigestUpdate(context.get(), block.data(), block.size());
    ASSIGN_OR_RETURN(block, ReadUpTo(*stream, kBlockBytes));
  } while (!block.empty());
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  EVP_DigestFinal(context.get(), digest.data(), &size);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), size});
}

// A bar on a terminal, and a line for each fifth in a log.
void ShowProgress(std::string_view name, int64_t before, int64_t done, int64_t total) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const int64_t marks = terminal ? 200 : 5;
  if (total < 8 * kBlockBytes || marks * done / total == marks * before / total) return;
  std::cerr << absl::StrFormat("%s%s [%-30s] %3d%% of %s%s", terminal ? "\r" : "", name,
                               std::string(30 * done / total, '#'), 100 * done / total, FormatBytes(total),
                               terminal && done < total ? "" : "\n");
}

// It goes on with what an earlier attempt left.
absl::Status Download(const Storage& storage, const Url& url, const HubFile& file, const Path& blob) {
  const Path partial = blob.string() + ".incomplete";
  ASSIGN_OR_RETURN(File out, File::OpenToAppend(partial));
  ASSIGN_OR_RETURN(int64_t done, out.Size());
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, storage.Open(url, done));
  while (done < file.bytes) {
    ASSIGN_OR_RETURN(const std::string block, ReadUpTo(*stream, std::min(kBlockBytes, file.bytes - done)));
    if (block.empty()) break;
    RETURN_IF_ERROR(out.Write(block));
    ShowProgress(url.name(), done, done + std::ssize(block), file.bytes);
    done += std::ssize(block);
  }
  RETURN_IF_ERROR(out.Sync());
  ASSIGN_OR_RETURN(const std::string digest, Digest(partial, file));
  if (digest == file.digest) return RenameDurably(partial, blob);
  unlink(partial.c_str());
  return BadInput(url, " does not match the hub's checksum, and was thrown away. Try again.");
}

// "" if the model is not in the cache.
std::string CachedCommit(const Path& root) {
  const std::string commit(absl::StripAsciiWhitespace(ReadFile(root / "refs/main").value_or("")));
  return IsHex(commit) ? commit : "";
}

// Other programs fetch only the files that they need. So a snapshot is whole only if nothing that we would choose is
// unaccounted for. As the hub's client does, we note a file that the model lacks under .no_exist.
std::vector<std::string> Unaccounted(const Path& root, const std::string& commit, std::set<std::string> names,
                                     const FileChoice& choose) {
  const std::set<std::string> present = names;
  if (!Exists(root / ".no_exist" / commit / kPreprocessor)) names.emplace(kPreprocessor);
  std::vector<std::string> chosen = choose(names);
  std::erase_if(chosen, [&](const std::string& name) { return present.contains(name); });
  return chosen;
}

std::set<std::string> FilesIn(const Path& snapshot) {
  std::set<std::string> names;
  for (const std::string& name : ListFolder(snapshot).value_or(std::vector<std::string>())) {
    if (Exists(snapshot / name)) names.insert(name);
  }
  return names;
}

// Empty unless it has all that is needed.
Path CachedSnapshot(const Path& root, const FileChoice& choose) {
  const std::string commit = CachedCommit(root);
  if (commit.empty()) return {};
  const Path snapshot = root / "snapshots" / commit;
  const std::set<std::string> names = FilesIn(snapshot);
  return choose(names).empty() || !Unaccounted(root, commit, names, choose).empty() ? Path() : snapshot;
}

absl::Status Fill(const Hub& hub, const std::string& model, const FileChoice& choose, const Path& root) {
  const Storage storage({.request = {.hub = hub}, .retries = 4});
  ASSIGN_OR_RETURN(const Url endpoint, Url::Parse(hub.endpoint));
  if (endpoint.scheme() != Url::Scheme::kHttp) return BadInput("HF_ENDPOINT must start with https:// or http://.");
  // A snapshot that has the weights is completed at its own commit.
  std::string commit = CachedCommit(root);
  if (choose(FilesIn(root / "snapshots" / commit)).empty()) commit.clear();
  ASSIGN_OR_RETURN(const Listing listing, ListModel(storage, endpoint / "api/models" / model, commit));
  std::set<std::string> names;
  for (const auto& [name, file] : listing.files) names.insert(name);
  const std::vector<std::string> chosen = choose(names);
  if (chosen.empty()) return BadInput("it is not a model of this kind: its config or its weights are missing.");

  const Path snapshot = root / "snapshots" / listing.commit;
  for (const Path& folder : {snapshot, root / "blobs", root / "refs"}) RETURN_IF_ERROR(MakeFolders(folder));
  std::cerr << "Downloading " << model << " into " << hub.cache.string() << ".\n";
  for (const std::string& name : chosen) {
    const HubFile& file = listing.files.at(name);
    const Path blob = root / "blobs" / file.digest;
    const Url url = endpoint / model / "resolve" / listing.revision / name;
    if (!Exists(blob)) RETURN_IF_ERROR(Download(storage, url, file, blob));
    unlink((snapshot / name).c_str());
    if (symlink((Path("../../blobs") / file.digest).c_str(), (snapshot / name).c_str()) != 0) {
      return FileError("create", snapshot / name, errno);
    }
  }
  if (!names.contains(std::string(kPreprocessor))) {
    RETURN_IF_ERROR(MakeFolders(root / ".no_exist" / listing.commit));
    RETURN_IF_ERROR(WriteFileAtomically(root / ".no_exist" / listing.commit / kPreprocessor, ""));
  }
  return WriteFileAtomically(root / "refs/main", listing.commit);
}

}  // namespace

absl::StatusOr<Path> FetchModel(const Hub& hub, const std::string& model, const FileChoice& choose) {
  const std::string name = "models--" + absl::StrReplaceAll(model, {{"/", "--"}});
  const Path root = hub.cache / name;
  if (Path cached = CachedSnapshot(root, choose); !cached.empty()) return cached;
  constexpr std::string_view kCure = "run `dalle2 convert fetch` with this config on a node that has a network";
  if (hub.offline)
    return BadInput(model, " is not in ", hub.cache.string(),
                    CachedCommit(root).empty() ? "" : " with all its files, such as preprocessor_config.json",
                    ", and the hub is set to offline. First ", kCure, ".");
  ASSIGN_OR_RETURN(const File lock, WaitForLock(hub.cache / ".locks" / name / "dalle2.lock"));
  if (Path cached = CachedSnapshot(root, choose); !cached.empty()) return cached;
  const absl::Status filled = Fill(hub, model, choose, root);
  if (absl::IsUnavailable(filled))
    return BadInput(filled.message(), " If this node has no network, first ", kCure, ".");
  RETURN_IF_ERROR(At(model, filled));
  return CachedSnapshot(root, choose);
}

}  // namespace dalle2
