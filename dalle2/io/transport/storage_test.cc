#include "dalle2/io/transport/storage.h"

#include <set>
#include <thread>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/hub.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Fault = WebServer::Fault;

std::string Noise(size_t size) {
  std::string bytes(size, 0);
  for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(Mix(i));
  return bytes;
}

absl::StatusOr<std::string> ReadWhole(const std::string& url,
                                      const StorageOptions& options = {.request = {.timeout_s = 1}, .retries = 2}) {
  ASSIGN_OR_RETURN(const auto stream, Storage(options).Open(Url::Parse(url).value()));
  return ReadUpTo(*stream, INT32_MAX);
}

TEST(HttpTest, AReadGoesOnFromWhereItBroke) {
  WebServer server;
  const std::string bytes = Noise(400000);
  server.Put("/a.tar", bytes);
  server.Expect({Fault::kBusy, Fault::kCutInHalf, Fault::kStall, Fault::kIgnoreRange});
  EXPECT_TRUE(ReadWhole(server.url() + "/a.tar").value() == bytes);
  ASSERT_EQ(server.requests().size(), 4);
  EXPECT_THAT(server.requests()[2], HasSubstr("bytes=200000-"));
  EXPECT_THAT(server.requests()[3], HasSubstr("bytes=300000-"));
}

TEST(HttpTest, AnErrorNamesTheFileAndNotItsSignature) {
  WebServer server;
  EXPECT_THAT(ReadWhole(server.url() + "/a.tar?signature=secret"),
              AllOf(IsBadInput("a.tar"), IsBadInput("404"), Not(IsBadInput("secret"))));
  server.Put("/a.tar", "a");
  server.Expect({Fault::kBusy, Fault::kBusy, Fault::kBusy});
  EXPECT_THAT(ReadWhole(server.url() + "/a.tar?signature=secret").status().ToString(),
              AllOf(HasSubstr("in 3 attempts"), Not(HasSubstr("secret"))));
}

TEST(CacheTest, KeepsWhatWasUsedLastWithinItsLimit) {
  WebServer server;
  const StorageOptions options = {.cache_folder = NewFolder(), .cache_bytes = 2500};
  std::string fetched;
  for (const char name : std::string("abacab")) {
    server.Put(std::string("/") + name, std::string(1000, name));
    const auto gets = [&] {
      return std::ranges::count_if(server.requests(), [](const std::string& text) { return text.starts_with("GET"); });
    };
    const int64_t before = gets();
    EXPECT_EQ(ReadWhole(server.url() + "/" + name, options).value(), std::string(1000, name));
    if (gets() > before + 1) fetched += name;                    // The first request only asks for the size.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // Files' times have ticks.
  }
  EXPECT_EQ(fetched, "abcb");
}

TEST(PipeTest, ACommandThatFailsOrStallsIsRunAgain) {
  const Path folder = NewFolder();
  Put(folder / "a", Noise(300000));
  const std::string command =
      "pipe:cd " + folder.string() +
      "; if mkdir 1; then head -c 1000 a; exit 1; elif mkdir 2; then head -c 200000 a; sleep 100; else cat a; fi";
  EXPECT_TRUE(ReadWhole(command).value() == Noise(300000));
  EXPECT_THAT(ReadWhole("pipe:echo no access with hunter2 >&2; false --token hunter2").status().ToString(),
              AllOf(HasSubstr("in 3 attempts"), Not(HasSubstr("hunter2"))));
}

TEST(UrlTest, HidesWhatMayBeACredential) {
  for (const char* url :
       {"https://me:hunter2@host/a.tar", "https://host/a.tar?X-Amz-Signature=hunter2",
        "s3://key:hun/hunter2@bucket/a.tar", "pipe:curl -H 'Authorization: Bearer hunter2' https://host/a.tar",
        "pipe:AWS_SECRET_ACCESS_KEY=hunter2 aws s3 cp s3://bucket/a.tar -",
        "pipe:curl -ume:hunter2 https://host/a.tar"}) {
    EXPECT_THAT(WithoutCredentials(url), AllOf(HasSubstr("a.tar"), Not(HasSubstr("hunter2"))));
  }
  for (const char* url : {"a b/c?.tar", "s3://bucket/{0..9}.tar", "http://host:80/a.tar",
                          "pipe:aws s3 cp --quiet s3://bucket/{0..9}.tar -"})
    EXPECT_EQ(WithoutCredentials(url), url);
}

class HubTest : public testing::Test {
 protected:
  HubTest() {
    server.Put("/api/models/a/b", R"({"sha": "c0ffee"})");
    // `git hash-object` and `sha256sum` of "hello\n".
    server.Put("/api/models/a/b/tree/main",
               R"([{"type": "file", "path": "small", "size": 6, "oid": "ce013625030ba8dba906f756967f9e9ca394464a"},
      {"type": "file", "path": "large", "size": 6, "oid": "00", "lfs": {"oid": "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"}}])");
    for (const char* revision : {"main", "c0ffee"}) {
      for (const char* name : {"small", "large"})
        server.Put(absl::StrCat("/a/b/resolve/", revision, "/", name), "hello\n");
    }
  }

  absl::StatusOr<Path> Fetch(bool offline = false) const {
    return FetchModel({server.url(), cache, "", offline}, "a/b", [](const std::set<std::string>& names) {
      return names.size() == 2 ? std::vector<std::string>{"small", "large"} : std::vector<std::string>();
    });
  }

  WebServer server;
  const Path cache = NewFolder();
};

TEST_F(HubTest, OneOfManyDownloadsAndThenNoNetworkIsNeeded) {
  EXPECT_THAT(Fetch(/*offline=*/true), IsBadInput("dalle2 convert fetch"));
  {
    std::vector<std::jthread> ranks(4);
    for (std::jthread& rank : ranks)
      rank = std::jthread([this] { EXPECT_EQ(Contents(Fetch().value() / "large"), "hello\n"); });
  }
  EXPECT_EQ(Fetch(/*offline=*/true).value(), cache / "models--a--b/snapshots/c0ffee");
  EXPECT_EQ(server.requests().size(), 4);
}

TEST_F(HubTest, AFileWithAnotherChecksumIsNotKept) {
  for (const char* revision : {"main", "c0ffee"})
    server.Put(absl::StrCat("/a/b/resolve/", revision, "/large"), "hullo\n");
  EXPECT_THAT(Fetch(), IsBadInput("large does not match the hub's checksum"));
  EXPECT_THAT(Fetch(/*offline=*/true), IsBadInput("is not in"));
}

}  // namespace
}  // namespace dalle2
