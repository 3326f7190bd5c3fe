#include "dalle2/io/transport/hub.h"

#include <curl/curl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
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

bool IsCommit(std::string_view revision) { return revision.size() == 40 && IsHex(revision); }

std::string PercentDecoded(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> decoded(curl_easy_unescape(nullptr, text.c_str(), 0, nullptr),
                                                            curl_free);
  return decoded == nullptr ? "" : decoded.get();
}

std::string NameInCache(const std::string& model) { return "models--" + absl::StrReplaceAll(model, {{"/", "--"}}); }

Storage StorageFor(const Hub& hub) { return Storage({.request = {.hub = hub}, .retries = 4}); }

absl::StatusOr<Url> EndpointOf(const Hub& hub) {
  ASSIGN_OR_RETURN(Url endpoint, Url::Parse(hub.endpoint));
  if (endpoint.scheme() != Url::Scheme::kHttp) return BadInput("HF_ENDPOINT must start with https:// or http://.");
  return endpoint;
}

// Its files in `folder`: at `commit`, or if that is empty at the commit that `revision` names now.
absl::StatusOr<Listing> ListModel(const Storage& storage, const Url& api, const std::string& commit,
                                  const std::string& revision = "main", const std::string& folder = "") {
  ASSIGN_OR_RETURN(const std::string text,
                   storage.Read(revision == "main" ? api : api / "revision" / revision, 0, 16 * kBlockBytes));
  const nlohmann::json about = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const std::string newest = about.contains("sha") && about["sha"].is_string() ? about["sha"].get<std::string>() : "";
  if (!IsHex(newest)) return BadInput(api, " did not answer as the hub does. Check HF_ENDPOINT and any proxy.");
  Listing listing = commit.empty() || commit == newest ? Listing{newest, revision, {}} : Listing{commit, commit, {}};
  absl::StatusOr<std::vector<HubEntry>> tree;
  const Url tree_url = api / "tree" / listing.revision / folder;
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
std::string CachedCommit(const Path& root, const std::string& revision = "main") {
  if (IsCommit(revision)) return revision;
  const std::string commit(absl::StripAsciiWhitespace(ReadFile(root / "refs" / revision).value_or("")));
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

// Downloads the file unless the cache has its contents, and links it into the listing's snapshot.
absl::Status AddToSnapshot(const Storage& storage, const Url& model, const Listing& listing, const std::string& name,
                           const Path& root) {
  const HubFile& file = listing.files.at(name);
  const Path blob = root / "blobs" / file.digest;
  const Path link = root / "snapshots" / listing.commit / name;
  for (const Path& folder : {link.parent_path(), root / "blobs", root / "refs"}) RETURN_IF_ERROR(MakeFolders(folder));
  if (!Exists(blob)) RETURN_IF_ERROR(Download(storage, model / "resolve" / listing.revision / name, file, blob));
  unlink(link.c_str());
  if (symlink(blob.lexically_relative(link.parent_path()).c_str(), link.c_str()) != 0)
    return FileError("create", link, errno);
  return absl::OkStatus();
}

absl::Status Fill(const Hub& hub, const std::string& model, const FileChoice& choose, const Path& root) {
  const Storage storage = StorageFor(hub);
  ASSIGN_OR_RETURN(const Url endpoint, EndpointOf(hub));
  // A snapshot that has the weights is completed at its own commit.
  std::string commit = CachedCommit(root);
  if (choose(FilesIn(root / "snapshots" / commit)).empty()) commit.clear();
  ASSIGN_OR_RETURN(const Listing listing, ListModel(storage, endpoint / "api/models" / model, commit));
  std::set<std::string> names;
  for (const auto& [name, file] : listing.files) names.insert(name);
  const std::vector<std::string> chosen = choose(names);
  if (chosen.empty()) return BadInput("it is not a model of this kind: its config or its weights are missing.");

  std::cerr << "Downloading " << model << " into " << hub.cache.string() << ".\n";
  for (const std::string& name : chosen) RETURN_IF_ERROR(AddToSnapshot(storage, endpoint / model, listing, name, root));
  if (!names.contains(std::string(kPreprocessor))) {
    RETURN_IF_ERROR(MakeFolders(root / ".no_exist" / listing.commit));
    RETURN_IF_ERROR(WriteFileAtomically(root / ".no_exist" / listing.commit / kPreprocessor, ""));
  }
  return WriteFileAtomically(root / "refs/main", listing.commit);
}

// Empty if the cache lacks it.
Path CachedFile(const Path& root, const HubFileName& file) {
  const std::string commit = CachedCommit(root, file.revision);
  const Path link = root / "snapshots" / commit / file.path;
  return commit.empty() || !Exists(link) ? Path() : link;
}

// A listing that has the file: at `commit`, or at the revision's newest if that is empty.
absl::StatusOr<Listing> ListFile(const Hub& hub, const HubFileName& file, const std::string& commit) {
  ASSIGN_OR_RETURN(const Url endpoint, EndpointOf(hub));
  ASSIGN_OR_RETURN(Listing listing, ListModel(StorageFor(hub), endpoint / "api/models" / file.model, commit,
                                              file.revision, Path(file.path).parent_path()));
  if (!listing.files.contains(file.path)) return BadInput("the hub has no such file. Check its name.");
  return listing;
}

absl::Status FillFile(const Hub& hub, const HubFileName& file, const Path& root) {
  const std::string commit = CachedCommit(root, file.revision);
  absl::StatusOr<Listing> listing = ListFile(hub, file, commit);
  // The file may be newer than the commit in the cache.
  if (!commit.empty() && absl::IsInvalidArgument(listing.status())) listing = ListFile(hub, file, "");
  RETURN_IF_ERROR(listing.status());
  ASSIGN_OR_RETURN(const Url endpoint, EndpointOf(hub));
  std::cerr << "Downloading " << file.Shown() << " into " << hub.cache.string() << ".\n";
  RETURN_IF_ERROR(AddToSnapshot(StorageFor(hub), endpoint / file.model, *listing, file.path, root));
  if (IsCommit(file.revision)) return absl::OkStatus();
  return WriteFileAtomically(root / "refs" / file.revision, listing->commit);
}

}  // namespace

absl::StatusOr<Path> FetchModel(const Hub& hub, const std::string& model, const FileChoice& choose) {
  const std::string name = NameInCache(model);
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

std::optional<HubFileName> HubFileName::Of(std::string_view url, const Hub& hub) {
  if (!absl::ConsumePrefix(&url, "https://huggingface.co/") && !absl::ConsumePrefix(&url, hub.endpoint + "/"))
    return std::nullopt;
  std::vector<std::string> parts = absl::StrSplit(url.substr(0, url.find_first_of("?#")), '/');
  if (parts.size() < 5 || (parts[2] != "resolve" && parts[2] != "raw" && parts[2] != "blob")) return std::nullopt;
  for (std::string& part : parts) {
    part = PercentDecoded(part);
    // Each part becomes a name in the cache.
    if (part.empty() || part == "." || part == ".." || absl::StrContains(part, '/')) return std::nullopt;
  }
  return HubFileName{parts[0] + "/" + parts[1], parts[3], absl::StrJoin(parts.begin() + 4, parts.end(), "/")};
}

std::string HubFileName::Shown() const {
  return absl::StrCat(model, revision == "main" ? "" : "@" + revision, "/", path);
}

absl::StatusOr<Path> FetchFile(const Hub& hub, const HubFileName& file) {
  const std::string name = NameInCache(file.model);
  const Path root = hub.cache / name;
  if (Path cached = CachedFile(root, file); !cached.empty()) return cached;
  constexpr std::string_view kCure = "run this command on a node that has a network";
  if (hub.offline)
    return BadInput(file.Shown(), " is not in ", hub.cache.string(), ", and the hub is set to offline. First ", kCure,
                    ".");
  ASSIGN_OR_RETURN(const File lock, WaitForLock(hub.cache / ".locks" / name / "dalle2.lock"));
  if (Path cached = CachedFile(root, file); !cached.empty()) return cached;
  const absl::Status filled = FillFile(hub, file, root);
  if (absl::IsUnavailable(filled)) return BadInput(filled.message(), " If this node has no network, ", kCure, ".");
  RETURN_IF_ERROR(At(file.Shown(), filled));
  return CachedFile(root, file);
}

absl::StatusOr<bool> IsCopyOf(const Hub& hub, const HubFileName& file, const Path& copy) {
  if (hub.offline) return absl::UnavailableError("the hub is set to offline.");
  ASSIGN_OR_RETURN(const Listing listing, ListFile(hub, file, ""));
  const HubFile& original = listing.files.at(file.path);
  ASSIGN_OR_RETURN(const File opened, File::OpenToRead(copy));
  ASSIGN_OR_RETURN(const int64_t bytes, opened.Size());
  if (bytes != original.bytes) return false;
  ASSIGN_OR_RETURN(const std::string digest, Digest(copy, original));
  return digest == original.digest;
}

}  // namespace dalle2
