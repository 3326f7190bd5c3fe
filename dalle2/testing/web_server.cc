#include "dalle2/testing/web_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <deque>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"

namespace dalle2 {

WebServer::WebServer() : listener_(Listen("127.0.0.1", 0).value()) {
  thread_ = std::thread([this] {
    std::deque<std::jthread> answers;
    for (int connection = 0; (connection = accept4(listener_.socket, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      if (answers.size() > 256) answers.pop_front();
      answers.emplace_back([this, connection] {
        Answer(connection);
        close(connection);
      });
    }
  });
}

WebServer::~WebServer() {
  shutdown(listener_.socket, SHUT_RDWR);
  thread_.join();
  close(listener_.socket);
}

std::string WebServer::url() const { return absl::StrCat("http://127.0.0.1:", listener_.port); }

void WebServer::Put(const std::string& path, std::string contents) {
  const absl::MutexLock lock(mutex_);
  files_[path] = std::move(contents);
}

void WebServer::Expect(std::vector<Fault> faults) {
  const absl::MutexLock lock(mutex_);
  faults_.assign(faults.rbegin(), faults.rend());
}

void WebServer::Intercept(Interceptor interceptor) {
  const absl::MutexLock lock(mutex_);
  interceptor_ = std::move(interceptor);
}

std::string WebServer::Response(std::string_view status, std::string_view body) {
  return absl::StrCat("HTTP/1.1 ", status, "\r\nConnection: close\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
}

std::vector<std::string> WebServer::requests() const {
  const absl::MutexLock lock(mutex_);
  return requests_;
}

void WebServer::Answer(int connection) {
  std::string request;
  for (char c = 0; !request.ends_with("\r\n\r\n"); request += c) {
    if (read(connection, &c, 1) != 1) return;
  }
  if (const size_t length = absl::AsciiStrToLower(request).find("content-length:"); length != std::string::npos) {
    std::string upload(std::stoull(request.substr(length + 15)), 0);
    if (!upload.empty()) recv(connection, upload.data(), upload.size(), MSG_WAITALL);
  }
  const std::vector<std::string> words = absl::StrSplit(request, absl::ByAnyChar(" ?"));
  std::optional<std::string> file;
  std::optional<Fault> fault;
  {
    const absl::MutexLock lock(mutex_);
    requests_.push_back(request);
    if (const std::optional<std::string> answer = interceptor_ ? interceptor_(request) : std::nullopt) {
      send(connection, answer->data(), answer->size(), MSG_NOSIGNAL);
      return;
    }
    if (files_.contains(words[1])) file = files_[words[1]];
    if (words[0] == "GET" && !faults_.empty()) {
      fault = faults_.back();
      faults_.pop_back();
    }
  }
  std::string status = file ? "200 OK" : "404 Not Found";
  std::string body = file.value_or("");
  if (const size_t range = request.find("bytes="); file && range != std::string::npos && fault != Fault::kIgnoreRange) {
    const size_t first = std::stoull(request.substr(range + 6));
    const char* after_dash = &request[request.find('-', range) + 1];
    const size_t last =
        std::min<size_t>(absl::ascii_isdigit(*after_dash) ? std::stoull(after_dash) : SIZE_MAX, body.size() - 1);
    status = first < body.size()
                 ? absl::StrCat("206 Partial Content\r\nContent-Range: bytes ", first, "-", last, "/", body.size())
                 : "416 Range Not Satisfiable";
    body = first < body.size() ? body.substr(first, last + 1 - first) : "";
  }
  if (fault == Fault::kBusy) status = "503 Service Unavailable";
  std::string answer = Response(status, body);
  if (words[0] != "GET") answer.resize(answer.size() - body.size());
  if (fault == Fault::kCutInHalf || fault == Fault::kStall) answer.resize(answer.size() - (body.size() + 1) / 2);
  send(connection, answer.data(), answer.size(), MSG_NOSIGNAL);
  if (fault == Fault::kStall) recv(connection, answer.data(), 1, 0);
}

}  // namespace dalle2
