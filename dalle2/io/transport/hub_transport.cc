#include "dalle2/io/transport/hub_transport.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/transport/http_transport.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

class HubTransport : public Transport {
 public:
  explicit HubTransport(const Request& request)
      : request_(request), hub_(request.hub ? *request.hub : Hub::FromEnvironment(CurrentEnvironment())) {}

  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const override {
    ASSIGN_OR_RETURN(const Url address, AddressOf(url, "", "resolve"));
    return MakeHttpTransport(request_)->Open(address, offset, length);
  }

  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const override {
    ASSIGN_OR_RETURN(const Url address, AddressOf(url, "", "resolve"));
    return MakeHttpTransport(request_)->Stat(address);
  }

  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    ASSIGN_OR_RETURN(const Url api, AddressOf(folder, "api", "tree"));
    ASSIGN_OR_RETURN(const std::vector<HubEntry> tree, GetHubTree(api, request_));
    std::vector<FolderEntry> entries;
    entries.reserve(tree.size());
    for (const HubEntry& entry : tree)
      entries.push_back({Path(entry.path).filename(), entry.is_folder, {entry.bytes, Hash(0, entry.digest)}});
    return entries;
  }

 private:
  // ENDPOINT/[api/]datasets/OWNER/NAME/VERB/REVISION/PATH
  absl::StatusOr<Url> AddressOf(const Url& url, std::string_view api, std::string_view verb) const {
    if (hub_.offline)
      return BadInput(url, " is on the hub, and HF_HUB_OFFLINE is set. Unset it, or download the data.");
    ASSIGN_OR_RETURN(const Url endpoint, Url::Parse(hub_.endpoint));
    if (endpoint.scheme() != Url::Scheme::kHttp) return BadInput("HF_ENDPOINT must start with https:// or http://.");
    const std::vector<std::string> parts = absl::StrSplit(url.text(), absl::MaxSplits('/', 3));
    if (parts.size() < 3 || parts[0] != "datasets") return BadInput(url, " is not hf://datasets/OWNER/NAME/PATH.");
    const std::pair<std::string, std::string> name = absl::StrSplit(parts[2], absl::MaxSplits('@', 1));
    const Url root = endpoint / api / "datasets" / parts[1] / name.first / verb;
    // The user has percent-encoded the revision already, as in refs%2Fconvert%2Fparquet.
    const Url revision = root.WithText(absl::StrCat(root.text(), "/", name.second.empty() ? "main" : name.second));
    return revision / (parts.size() > 3 ? absl::StripSuffix(parts[3], "/") : "");
  }

  Request request_;
  Hub hub_;
};

}  // namespace

absl::StatusOr<std::vector<HubEntry>> GetHubTree(const Url& api, const Request& request) {
  ASSIGN_OR_RETURN(const std::vector<std::string> pages, GetPages(api, request));
  std::vector<HubEntry> entries;
  try {
    for (const std::string& page : pages) {
      for (const nlohmann::json& entry : nlohmann::json::parse(page)) {
        const bool is_large = entry.contains("lfs") && entry["lfs"].is_object();
        entries.push_back({.path = entry.at("path"),
                           .is_folder = entry.at("type") != "file",
                           .bytes = GetInt64(entry.value("size", nlohmann::json(0))),
                           .digest = (is_large ? entry["lfs"] : entry).value("oid", "")});
      }
    }
  } catch (const nlohmann::json::exception&) {
    return BadInput(api, " did not answer as the hub does. Check HF_ENDPOINT and any proxy.");
  }
  return entries;
}

std::optional<Url> AsHubUrl(const Url& url, const Hub& hub) {
  std::string_view rest = url.text();
  if (url.scheme() != Url::Scheme::kHttp || !absl::ConsumePrefix(&rest, hub.endpoint + "/datasets/"))
    return std::nullopt;
  const std::vector<std::string> parts = absl::StrSplit(rest.substr(0, rest.find('?')), absl::MaxSplits('/', 4));
  if (parts.size() < 5 || parts[2] != "resolve" || absl::StrContains(parts[4], '%')) return std::nullopt;
  const absl::StatusOr<Url> name =
      Url::Parse(absl::StrCat("hf://datasets/", parts[0], "/", parts[1], "@", parts[3], "/", parts[4]));
  return name.ok() ? std::optional(*name) : std::nullopt;
}

std::unique_ptr<Transport> MakeHubTransport(const Request& request) { return std::make_unique<HubTransport>(request); }

}  // namespace dalle2
