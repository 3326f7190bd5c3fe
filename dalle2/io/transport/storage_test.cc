#include "dalle2/io/transport/storage.h"

#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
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

TEST(HttpTest, NeitherAShortAnswerNorAProxysPagePassesForTheFileOrReachesTheCache) {
  const std::string bytes = Noise(9000);
  for (const std::string& wrong :
       {"HTTP/1.1 200 OK\r\n\r\n" + bytes.substr(0, 5000), WebServer::Response("200 OK", "Log in"),
        std::string("HTTP/1.1 200 OK\r\n\r\n<html>")}) {
    WebServer server;
    server.Put("/a.tar", bytes);
    // The first request asks for the size.
    server.Intercept(
        [&, count = 0](const std::string&) mutable { return ++count == 2 ? std::optional(wrong) : std::nullopt; });
    const StorageOptions options = {.cache_folder = NewFolder(), .cache_bytes = 1 << 20};
    for (int time = 0; time < 2; ++time) EXPECT_TRUE(ReadWhole(server.url() + "/a.tar", options).value() == bytes);
  }
}

TEST(HttpTest, AProxysPageDoesNotGiveAFileItsSize) {
  WebServer server;
  server.Put("/a.tar", Noise(9000));
  server.Intercept([count = 0](const std::string&) mutable {
    return ++count == 1 ? std::optional(WebServer::Response("200 OK", "\n<html>")) : std::nullopt;
  });
  EXPECT_EQ(Storage({.retries = 1}).Size(Url::Parse(server.url() + "/a.tar").value()).value(), 9000);
}

TEST(HttpTest, ItWaitsAsLongAsTheServerAsksAndCountsNoFailure) {
  for (const char* header : {"Retry-After: 1", R"(RateLimit: "resolvers";r=0;t=0)"}) {
    WebServer server;
    server.Put("/a", "a");
    const absl::Time open = absl::Now() + absl::Milliseconds(900);
    server.Intercept([&](const std::string&) {
      return absl::Now() < open ? std::optional(WebServer::Response(absl::StrCat("429 Wait\r\n", header), ""))
                                : std::nullopt;
    });
    EXPECT_EQ(ReadWhole(server.url() + "/a", {.retries = 0}).value(), "a");
    EXPECT_LE(server.requests().size(), 2);
  }
}

TEST(CatalogTest, ASecondRankAsksNothing) {
  WebServer server;
  server.Put("/a", "abc");
  const Url url = Url::Parse(server.url() + "/a").value();
  const auto first = std::make_shared<Catalog>();
  const auto second = std::make_shared<Catalog>();
  first->StartKeepingContents();
  for (const std::shared_ptr<Catalog>& catalog : {first, second}) {
    const Storage storage({.catalog = catalog});
    EXPECT_EQ(storage.Size(url).value(), 3);
    EXPECT_EQ(storage.Read(url, 1, 1).value(), "b");
    EXPECT_FALSE(storage.Has(url.parent() / "b").value());
    second->Merge(first->StopAndSerialize());
  }
  EXPECT_EQ(server.requests().size(), 3);
}

TEST(CacheTest, AFileWithAnotherETagIsFetchedAgain) {
  WebServer server;
  const StorageOptions options = {.cache_folder = NewFolder(), .cache_bytes = 2500};
  for (const std::string version : {"cat", "dog"}) {
    server.Intercept([=](const std::string&) { return WebServer::Response("200 OK\r\nETag: " + version, version); });
    EXPECT_EQ(ReadWhole(server.url() + "/a", options).value(), version);
  }
}

TEST(CacheTest, AFileThatCannotBeKeptIsNotFetchedForIt) {
  WebServer server;
  server.Put("/a", Noise(9000));
  EXPECT_OK(
      Storage({.cache_folder = NewFolder(), .cache_bytes = 2500}).AddToCache(Url::Parse(server.url() + "/a").value()));
  EXPECT_THAT(server.requests(), testing::Each(HasSubstr("bytes=0-0")));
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

TEST(HubSettingsTest, FollowsTheHubsClient) {
  const Path home = NewFolder();
  Put(home / "secret", "abc\n");
  const Hub hub = Hub::FromEnvironment(
      {{"HOME", home}, {"HF_HOME", "~/hf"}, {"HF_TOKEN_PATH", "~/secret"}, {"TRANSFORMERS_OFFLINE", "1"}});
  EXPECT_EQ(hub.cache, home / "hf/hub");
  EXPECT_EQ(hub.token, "abc");
  EXPECT_TRUE(hub.offline);
  EXPECT_EQ(Hub::FromEnvironment({{"HF_HOME", "/a"}, {"HUGGINGFACE_HUB_CACHE", "/b"}}).cache, "/b");
}

TEST(HubDataTest, AListingsPagesGiveAllSizesAndOnlyTheHubGetsTheToken) {
  WebServer hub;
  WebServer elsewhere;
  elsewhere.Put("/blob", "a");
  hub.Intercept([&](const std::string& request) {
    if (absl::StrContains(request, "/resolve/"))
      return WebServer::Response("302 Found\r\nLocation: " + elsewhere.url() + "/blob", "");
    const bool is_last = absl::StrContains(request, "cursor=");
    std::string page;
    for (int i = is_last ? 10 : 0; i < (is_last ? 20 : 10); ++i)
      absl::StrAppend(&page, page.empty() ? "[" : ",", R"({"type": "file", "oid": "0", "size": 1, "path": "x/)", i,
                      R"(.tar"})");
    const std::string link = "\r\nLink: <" + hub.url() + R"(/api/datasets/a/b/tree/v1/x?cursor=1>; rel="next")";
    return WebServer::Response(absl::StrCat("200 OK", is_last ? "" : link), page + "]");
  });
  const StorageOptions options = {.request = {.hub = Hub{.endpoint = hub.url(), .token = "hunter2"}}};
  for (const std::string& folder :
       {std::string("hf://datasets/a/b@v1/x/"), hub.url() + "/datasets/a/b/resolve/v1/x/"}) {
    std::vector<Url> urls(20);
    for (size_t i = 0; i < urls.size(); ++i) urls[i] = Url::Parse(absl::StrCat(folder, i, ".tar")).value();
    EXPECT_EQ(Storage(options).StatAll(urls).value().back().value().bytes, 1);
    EXPECT_EQ(ReadWhole(folder + "0.tar", options).value(), "a");
  }
  EXPECT_THAT(hub.requests(), AllOf(testing::SizeIs(6), testing::Each(HasSubstr("Bearer hunter2"))));
  EXPECT_EQ(ReadWhole(elsewhere.url() + "/blob", options).value(), "a");
  EXPECT_THAT(elsewhere.requests(), testing::Each(Not(HasSubstr("hunter2"))));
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

TEST_F(HubTest, ASnapshotThatAnotherProgramLeftIsCompleted) {
  const auto fetch = [&](bool offline) {
    return FetchModel({server.url(), cache, "", offline}, "a/b", [](const std::set<std::string>& names) {
      std::vector<std::string> chosen = {"small"};
      if (names.contains("preprocessor_config.json")) chosen.emplace_back("preprocessor_config.json");
      return chosen;
    });
  };
  Put(cache / "models--a--b/refs/main", "c0ffee");
  Put(cache / "models--a--b/snapshots/c0ffee/small", "hello\n");
  EXPECT_THAT(fetch(/*offline=*/true), IsBadInput("preprocessor_config.json"));
  server.Put("/api/models/a/b", R"({"sha": "decade"})");
  server.Put("/api/models/a/b/tree/c0ffee",
             R"([{"type": "file", "path": "small", "size": 6, "oid": "ce013625030ba8dba906f756967f9e9ca394464a"},
      {"type": "file", "path": "preprocessor_config.json", "size": 6, "oid": "ce013625030ba8dba906f756967f9e9ca394464a"}])");
  ASSERT_OK(fetch(/*offline=*/false));
  EXPECT_EQ(Contents(fetch(/*offline=*/true).value() / "preprocessor_config.json"), "hello\n");
}

TEST_F(HubTest, ASnapshotWithNoWeightsDoesNotKeepUsAtItsCommit) {
  Put(cache / "models--a--b/refs/main", "01dc0de");
  Put(cache / "models--a--b/snapshots/01dc0de/small", "hello\n");
  EXPECT_EQ(Fetch().value(), cache / "models--a--b/snapshots/c0ffee");
}

TEST_F(HubTest, AListingWithAnImpossibleSizeIsRefused) {
  server.Put("/api/models/a/b/tree/main", R"([{"type": "file", "path": "small", "size": 1e25, "oid": "00"}])");
  EXPECT_THAT(Fetch(), IsBadInput("did not answer as the hub does"));
}

TEST_F(HubTest, AFileWithAnotherChecksumIsNotKept) {
  for (const char* revision : {"main", "c0ffee"})
    server.Put(absl::StrCat("/a/b/resolve/", revision, "/large"), "hullo\n");
  EXPECT_THAT(Fetch(), IsBadInput("large does not match the hub's checksum"));
  EXPECT_THAT(Fetch(/*offline=*/true), IsBadInput("is not in"));
}

}  // namespace
}  // namespace dalle2
