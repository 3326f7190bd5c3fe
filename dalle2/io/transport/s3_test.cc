// S3 against a loopback server that misbehaves. ci/s3 runs against a real MinIO.

#include <atomic>

#include "absl/strings/match.h"
#include "dalle2/io/transport/http_transport.h"
#include "dalle2/io/transport/s3_writer.h"
#include "dalle2/io/transport/waiting.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"

namespace dalle2 {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::string Refusal(std::string_view status, std::string_view code) {
  return WebServer::Response(status, absl::StrCat("<Error><Code>", code, "</Code><Message>no</Message></Error>"));
}

// AWS's library reads the profile once, so all tests share a server. Only the profile says where it is.
WebServer& Server() {
  static WebServer& server = []() -> WebServer& {
    auto& made = *new WebServer();
    const Path config = NewFolder() / "config";
    Put(config, absl::StrCat("[default]\nregion = us-east-1\nendpoint_url = ", made.url(), "\n"));
    setenv("AWS_CONFIG_FILE", config.c_str(), 1);
    setenv("AWS_ACCESS_KEY_ID", "key", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "secret", 1);
    return made;
  }();
  return server;
}

class S3Test : public testing::Test {
 protected:
  ~S3Test() override { server.Intercept(nullptr); }

  static Url At(std::string_view name) { return Url::Parse(absl::StrCat("s3://", name)).value(); }

  int64_t Requests(std::string_view start) const {
    return std::ranges::count_if(server.requests(), [&](const std::string& text) { return text.starts_with(start); });
  }

  // Uploads a file of three parts. The second meets this many 503s.
  absl::Status Upload(const std::string& name, int faults) {
    server.Intercept(
        [left = std::make_shared<std::atomic<int>>(faults)](const std::string& request) -> std::optional<std::string> {
          if (absl::StrContains(request, "?uploads"))
            return WebServer::Response(
                "200 OK", "<InitiateMultipartUploadResult><UploadId>7</UploadId></InitiateMultipartUploadResult>");
          if (absl::StrContains(request, "partNumber=2") && (*left)-- > 0) return Refusal("503 Slow Down", "SlowDown");
          if (request.starts_with("POST")) return WebServer::Response("200 OK", "<CompleteMultipartUploadResult/>");
          return WebServer::Response("200 OK\r\nETag: \"e\"", "");
        });
    const Path file = NewFolder() / "file";
    Put(file, "");
    std::filesystem::resize_file(file, 33 << 20);
    return UploadToS3(file, At(name), storage);
  }

  WebServer& server = Server();
  const Storage storage{{.retries = 1}};
};

TEST_F(S3Test, AFaultCostsOnlyItsPart) {
  EXPECT_OK(Upload("mirror/a", /*faults=*/1));
  EXPECT_EQ(Requests("POST /mirror/a?uploads"), 1);
  EXPECT_EQ(Requests("PUT /mirror/a?partNumber=1"), 1);
  EXPECT_EQ(Requests("PUT /mirror/a?partNumber=2"), 2);
  EXPECT_EQ(Requests("POST /mirror/a?uploadId=7"), 1);
}

TEST_F(S3Test, AnUploadThatFailsIsAborted) {
  EXPECT_TRUE(absl::IsUnavailable(Upload("mirror/b", /*faults=*/9)));
  EXPECT_EQ(Requests("DELETE /mirror/b?uploadId=7"), 1);
  EXPECT_EQ(Requests("POST /mirror/b?uploadId"), 0);
}

TEST_F(S3Test, ExpiredCredentialsAreNamedAndNotRetried) {
  server.Intercept([](const std::string&) { return Refusal("400 Bad Request", "ExpiredToken"); });
  EXPECT_THAT(storage.Size(At("old/a.tar")), IsBadInput("credentials have expired"));
  EXPECT_EQ(Requests("GET /old/"), 1);
}

TEST_F(S3Test, ABucketThatRefusesListingIsStillRead) {
  server.Intercept([](const std::string& request) -> std::optional<std::string> {
    return absl::StrContains(request, "list-type") ? std::optional(Refusal("403 Forbidden", "AccessDenied"))
                                                   : std::nullopt;
  });
  std::vector<Url> urls;
  for (int i = 0; i < 20; ++i) {
    server.Put(absl::StrCat("/closed/", i), "abc");
    urls.push_back(At(absl::StrCat("closed/", i)));
  }
  ASSERT_OK_AND_ASSIGN(const auto infos, storage.StatAll(urls));
  for (const std::optional<FileInfo>& info : infos) EXPECT_EQ(info.value().bytes, 3);
  EXPECT_EQ(storage.Read(urls[0], 1, 9).value(), "bc");
}

TEST_F(S3Test, NeitherAProxysPageNorAnotherVersionPassesForTheFile) {
  const Storage remembering({.retries = 0, .catalog = std::make_shared<Catalog>()});
  server.Intercept([](const std::string&) { return WebServer::Response("200 OK", "<html>"); });
  EXPECT_TRUE(absl::IsUnavailable(remembering.Size(At("b/a.npy")).status()));
  server.Intercept([](const std::string&) { return WebServer::Response("200 OK\r\nETag: \"1\"", "cat"); });
  EXPECT_EQ(remembering.Size(At("b/a.npy")).value(), 3);
  server.Intercept([](const std::string&) { return WebServer::Response("200 OK\r\nETag: \"2\"", "dog"); });
  EXPECT_THAT(remembering.Read(At("b/a.npy"), 1, 2).status().message(), HasSubstr("was replaced"));
}

TEST_F(S3Test, AnInterruptEndsARequestThatHasStalled) {
  server.Put("/slow/a.tar", std::string(1000, 'a'));
  server.Expect({WebServer::Fault::kStall});
  InterruptWaits();
  const Storage interruptible({.request = {.interruptible = true}, .retries = 0});
  EXPECT_TRUE(absl::IsCancelled(interruptible.Read(At("slow/a.tar"), 0, 1000).status()));
}

TEST(S3PartTest, AFileOfAnySizeHasAtMostTenThousandParts) {
  for (const int64_t gib : {1, 98, 200, 5000}) {
    EXPECT_GE(10'000 * S3PartBytes(gib << 30), gib << 30);
    EXPECT_GE(S3PartBytes(gib << 30), 5 << 20);
  }
}

TEST_F(S3Test, RequestsGoThroughTheEnvironmentsProxy) {
  const WebServer proxy;
  setenv("http_proxy", proxy.url().c_str(), 1);
  unsetenv("no_proxy");
  EXPECT_EQ(storage.Size(At("far/a.tar")).value(), std::nullopt);
  unsetenv("http_proxy");
  EXPECT_THAT(proxy.requests(), Contains(StartsWith(absl::StrCat("GET ", server.url(), "/far/a.tar"))));
}

TEST(CertificateTest, EachClientsOwnVariableComesFirst) {
  const Path folder = NewFolder();
  for (const char* name : {"SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    Put(folder / name, "");
    setenv(name, (folder / name).c_str(), 1);
  }
  EXPECT_THAT(CertificateBundle("AWS_CA_BUNDLE"), HasSubstr("AWS_CA_BUNDLE"));
  EXPECT_THAT(CertificateBundle("REQUESTS_CA_BUNDLE"), HasSubstr("REQUESTS_CA_BUNDLE"));
}

}  // namespace
}  // namespace dalle2
