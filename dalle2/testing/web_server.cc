#include "dalle2/testing/web_server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"

namespace dalle2 {

WebServer::WebServer() : listener_(Listen("127.0.0.1", 0).value()) {
  thread_ = std::thread([this] {
    std::vector<std::jthread> answers;
    for (int connection = 0; (connection = accept4(listener_.socket, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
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

std::vector<std::string> WebServer::requests() const {
  const absl::MutexLock lock(mutex_);
  return requests_;
}

void WebServer::Answer(int connection) {
  std::string request;
  for (char c = 0; !request.ends_with("\r\n\r\n"); request += c) {
    if (read(connection, &c, 1) != 1) return;
  }
  const std::vector<std::string> words = absl::StrSplit(request, absl::ByAnyChar(" ?"));
  std::optional<std::string> file;
  std::optional<Fault> fault;
  {
    const absl::MutexLock lock(mutex_);
    requests_.push_back(request);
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
    status = first < body.size() ? absl::StrCat("206 Partial Content\r\nContent-Range: bytes ", first, "-",
                                                body.size() - 1, "/", body.size())
                                 : "416 Range Not Satisfiable";
    body.erase(0, first);
  }
  if (fault == Fault::kBusy) status = "503 Service Unavailable";
  std::string answer =
      absl::StrCat("HTTP/1.1 ", status, "\r\nConnection: close\r\nContent-Length: ", body.size(), "\r\n\r\n");
  if (words[0] == "GET")
    answer += fault == Fault::kCutInHalf || fault == Fault::kStall ? body.substr(0, body.size() / 2) : body;
  send(connection, answer.data(), answer.size(), MSG_NOSIGNAL);
  if (fault == Fault::kStall) recv(connection, answer.data(), 1, 0);
}

}  // namespace dalle2
