#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "absl/strings/numbers.h"
#include "dalle2/base/environment.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {
namespace {

// One GET. libcurl runs only while Read waits, so a reader that pauses holds the server back and buffers nothing.
class HttpStream : public Stream {
 public:
  HttpStream(Url url, const Request& request, int64_t offset, int64_t length)
      : url_(std::move(url)), timeout_(request.timeout_s), unwanted_(offset) {
    for (const std::string& header : request.http_headers) headers_ = curl_slist_append(headers_, header.c_str());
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
    if (const std::string bundle = CertificateBundle(); !bundle.empty())
      curl_easy_setopt(easy_, CURLOPT_CAINFO, bundle.c_str());
    if (offset > 0 || length > 0) {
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
      if (std::chrono::steady_clock::now() - heard_ > timeout_) {
        return absl::UnavailableError(absl::StrCat("the server sent nothing for ", timeout_.count(), " s"));
      }
      curl_multi_poll(multi_, nullptr, 0, 200, nullptr);
    }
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

  // Of the whole file, or 0 if the server does not say.
  int64_t size() const {
    curl_header* header = nullptr;
    if (curl_easy_header(easy_, status() == 200 ? "Content-Length" : "Content-Range", 0, CURLH_HEADER, -1, &header) !=
        0)
      return 0;
    const std::string_view value = header->value;
    int64_t bytes = 0;
    return absl::SimpleAtoi(value.substr(value.rfind('/') + 1), &bytes) ? bytes : 0;
  }

 private:
  static size_t Receive(char* data, size_t /*one*/, size_t size, HttpStream* self) {
    self->heard_ = std::chrono::steady_clock::now();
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
    if (code >= 500 || code == 408 || code == 429) return absl::UnavailableError(absl::StrCat("HTTP status ", code));
    return BadInput("cannot read ", url_, ": HTTP status ", code, ". Check the name, and your right to read it.");
  }

  Url url_;
  std::chrono::duration<double> timeout_;
  int64_t unwanted_;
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
  absl::StatusOr<std::optional<int64_t>> Size(const Url& url) const override {
    HttpStream stream(url, request_, 0, 1);
    std::array<char, 1> first{};
    const absl::Status status = stream.Read(first).status();
    if (stream.status() == 404 || stream.status() == 410) return std::nullopt;
    RETURN_IF_ERROR(status);
    return stream.size();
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

std::string CertificateBundle() {
  static const std::string kBundle = [] {  // NOLINT(readability-identifier-naming)
    const Environment environment = CurrentEnvironment();
    std::error_code error;
    const Path packed =
        std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "../share/ca-certificates.pem";
    for (const std::string& file :
         {Lookup(environment, "SSL_CERT_FILE"), Lookup(environment, "CURL_CA_BUNDLE"),
          Lookup(environment, "AWS_CA_BUNDLE"), std::string("/etc/ssl/certs/ca-certificates.crt"),
          std::string("/etc/pki/tls/certs/ca-bundle.crt"), packed.string()}) {
      if (Exists(file)) return file;
    }
    return std::string();
  }();
  return kBundle;
}

}  // namespace dalle2
