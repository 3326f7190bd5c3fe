#include "dalle2/io/transport/http_transport.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/file_kind.h"
#include "dalle2/io/transport/storage.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

// One GET. libcurl runs only while Read waits, so a reader that pauses holds the server back and buffers nothing.
class HttpStream : public Stream {
 public:
  HttpStream(Url url, const Request& request, int64_t offset, int64_t length)
      : url_(std::move(url)), request_(request), unwanted_(offset), asks_for_range_(offset > 0 || length > 0) {
    // libcurl drops this header when it is redirected to another host.
    const Hub hub = request.hub ? *request.hub : Hub::FromEnvironment(CurrentEnvironment());
    is_on_hub_ = url_.text().starts_with(hub.endpoint + "/");
    if (is_on_hub_ && !hub.token.empty())
      headers_ = curl_slist_append(headers_, ("Authorization: Bearer " + hub.token).c_str());
    curl_easy_setopt(easy_, CURLOPT_URL, url_.text().c_str());
    curl_easy_setopt(easy_, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(easy_, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(easy_, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(easy_, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy_, CURLOPT_NETRC, CURL_NETRC_OPTIONAL);
    curl_easy_setopt(easy_, CURLOPT_USERAGENT, "dalle2");
    curl_easy_setopt(easy_, CURLOPT_BUFFERSIZE, 256L << 10);
    curl_easy_setopt(easy_, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(easy_, CURLOPT_WRITEFUNCTION, &HttpStream::Receive);
    curl_easy_setopt(easy_, CURLOPT_WRITEDATA, this);
    if (const std::string bundle = CertificateBundle("REQUESTS_CA_BUNDLE"); !bundle.empty())
      curl_easy_setopt(easy_, CURLOPT_CAINFO, bundle.c_str());
    if (asks_for_range_) {
      const std::string range = absl::StrCat(offset, "-", length > 0 ? absl::StrCat(offset + length - 1) : "");
      curl_easy_setopt(easy_, CURLOPT_RANGE, range.c_str());
    }
    curl_multi_add_handle(multi_, easy_);
  }
  HttpStream(const HttpStream&) = delete;
  HttpStream& operator=(const HttpStream&) = delete;

  ~HttpStream() override {
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_cleanup(easy_);
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
  }

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    heard_ = std::chrono::steady_clock::now();
    while (used_ == buffer_.size() && !result_) {
      buffer_.clear();
      used_ = 0;
      int running = 0;
      curl_multi_perform(multi_, &running);
      if (const CURLMsg* message = curl_multi_info_read(multi_, &running)) result_ = message->data.result;
      if (!buffer_.empty() || result_) break;
      RETURN_IF_ERROR(
          KeepWaiting(request_, (std::chrono::steady_clock::now() - heard_) / std::chrono::duration<double>(1)));
      curl_multi_poll(multi_, nullptr, 0, 200, nullptr);
    }
    if (got_page_) return absl::UnavailableError(kProxyPage);
    const size_t count = buffer_.copy(out.data(), out.size(), used_);
    used_ += count;
    if (count == 0 && result_) RETURN_IF_ERROR(Outcome(*result_));
    return count;
  }

  int64_t status() const {
    long code = 0;  // NOLINT(google-runtime-int)
    curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  int64_t file_bytes() const override {
    const std::string value = Header(status() == 200 ? "Content-Length" : "Content-Range");
    int64_t bytes = 0;
    return absl::SimpleAtoi(value.substr(value.rfind('/') + 1), &bytes) ? bytes : 0;
  }

  // Of the last answer, after any redirects. "" if there is none.
  std::string Header(const char* name) const {
    curl_header* header = nullptr;
    return curl_easy_header(easy_, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
  }

 private:
  // The seconds to wait, from Retry-After or from the hub's `RateLimit: "resolvers";r=0;t=SECONDS`.
  std::optional<double> RequestedDelay() const {
    curl_off_t seconds = 0;
    curl_easy_getinfo(easy_, CURLINFO_RETRY_AFTER, &seconds);
    if (seconds > 0) return seconds;
    const std::string limit = Header("RateLimit");
    for (std::string_view part : absl::StrSplit(limit, absl::ByAnyChar(";, "))) {
      if (status() == 429 && absl::ConsumePrefix(&part, "t=") && absl::SimpleAtoi(part, &seconds)) return seconds + 1;
    }
    return std::nullopt;
  }

  static size_t Receive(char* data, size_t /*one*/, size_t size, HttpStream* self) {
    self->heard_ = std::chrono::steady_clock::now();
    // With a size, and no range asked for, the caller can tell whether the page is the file.
    if (std::exchange(self->is_at_start_, false) && self->status() == 200 && IsWebPage({data, size}))
      self->got_page_ = self->asks_for_range_ || self->file_bytes() == 0;
    // A server that knows no ranges sends the file from its start.
    const size_t dropped = self->status() == 206 ? 0 : std::min<size_t>(self->unwanted_, size);
    self->unwanted_ -= static_cast<int64_t>(dropped);
    self->buffer_.append(data + dropped, size - dropped);
    return size;
  }

  absl::Status Outcome(CURLcode result) const {
    const int64_t code = status();
    if (result == CURLE_OK || code == 416) return absl::OkStatus();  // 416: the offset is the file's end.
    if (result != CURLE_HTTP_RETURNED_ERROR) {
      const bool lasting = result == CURLE_URL_MALFORMAT || result == CURLE_PEER_FAILED_VERIFICATION ||
                           result == CURLE_UNSUPPORTED_PROTOCOL || result == CURLE_SSL_CACERT_BADFILE;
      if (!lasting) return absl::UnavailableError(curl_easy_strerror(result));
      return BadInput("cannot read ", url_, ": ", curl_easy_strerror(result), ". Check the URL and SSL_CERT_FILE.");
    }
    if (code >= 500 || code == 408 || code == 429) {
      const std::string text = absl::StrCat("HTTP status ", code);
      const std::optional<double> delay = RequestedDelay();
      return delay ? RetryAfter(text, *delay) : absl::UnavailableError(text);
    }
    if (is_on_hub_ && (code == 401 || code == 403)) {
      return BadInput("cannot read ", url_, ": HTTP status ", code,
                      ". Check the name. If it is private or gated, accept its terms on the hub and set HF_TOKEN.");
    }
    return BadInput("cannot read ", url_, ": HTTP status ", code, ". Check the name, and your right to read it.");
  }

  Url url_;
  Request request_;
  bool is_on_hub_;
  int64_t unwanted_;
  bool asks_for_range_;
  bool is_at_start_ = true;
  bool got_page_ = false;
  CURLM* multi_ = curl_multi_init();
  CURL* easy_ = curl_easy_init();
  curl_slist* headers_ = nullptr;
  std::string buffer_;
  size_t used_ = 0;
  std::optional<CURLcode> result_;
  std::chrono::steady_clock::time_point heard_;
};

class HttpTransport : public Transport {
 public:
  explicit HttpTransport(Request request) : request_(std::move(request)) {}

  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t length) const override {
    return std::make_unique<HttpStream>(url, request_, offset, length);
  }

  // By GET, since a signed URL is not valid for HEAD.
  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const override {
    HttpStream stream(url, request_, 0, 1);
    std::array<char, 1> first{};
    const absl::Status status = stream.Read(first).status();
    if (stream.status() == 404 || stream.status() == 410) return std::nullopt;
    RETURN_IF_ERROR(status);
    const std::string version = stream.Header("ETag") + stream.Header("Last-Modified");
    return FileInfo{stream.file_bytes(), version.empty() ? 0 : Hash(0, version)};
  }

  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    return BadInput(folder, " cannot be listed over HTTP. Give a pattern, such as {00000..00099}.tar.");
  }

 private:
  Request request_;
};

}  // namespace

std::unique_ptr<Transport> MakeHttpTransport(const Request& request) {
  return std::make_unique<HttpTransport>(request);
}

absl::StatusOr<std::vector<std::string>> GetPages(const Url& url, const Request& request) {
  std::vector<std::string> pages;
  std::set<std::string> seen;
  for (std::string next = url.text(); !next.empty() && seen.insert(next).second;) {
    HttpStream stream(url.WithText(std::exchange(next, "")), request, 0, Transport::kToTheEnd);
    ASSIGN_OR_RETURN(pages.emplace_back(), ReadUpTo(stream, 256 << 20));
    const std::string links = stream.Header("Link");
    for (const std::string_view link : absl::StrSplit(links, '<')) {
      if (absl::StrContains(link, R"(rel="next")")) next = link.substr(0, link.find('>'));
    }
  }
  return pages;
}

std::string CertificateBundle(const char* variable) {
  const Environment environment = CurrentEnvironment();
  std::error_code error;
  const Path packed =
      std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "../share/ca-certificates.pem";
  for (const std::string& file :
       {Lookup(environment, variable), Lookup(environment, "SSL_CERT_FILE"), Lookup(environment, "CURL_CA_BUNDLE"),
        Lookup(environment, "AWS_CA_BUNDLE"), std::string("/etc/ssl/certs/ca-certificates.crt"),
        std::string("/etc/pki/tls/certs/ca-bundle.crt"), packed.string()}) {
    if (Exists(file)) return file;
  }
  return "";
}

}  // namespace dalle2
