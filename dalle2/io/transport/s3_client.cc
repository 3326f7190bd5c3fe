#include "dalle2/io/transport/s3_client.h"

#include <cmath>
#include <map>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "aws/core/Aws.h"
#include "aws/core/auth/AWSCredentialsProviderChain.h"
#include "aws/core/client/DefaultRetryStrategy.h"
#include "aws/core/config/ConfigAndCredentialsCacheManager.h"
#include "aws/s3/model/HeadBucketRequest.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/http_transport.h"

namespace dalle2 {
namespace {

using Aws::S3::S3Client;

std::string Endpoint() {
  const Environment environment = CurrentEnvironment();
  for (const char* name : {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"}) {
    if (std::string value = Lookup(environment, name); !value.empty()) return value;
  }
  return Aws::Config::GetCachedConfigValue("endpoint_url");
}

struct Connection {
  const S3Client* client = nullptr;  // It is never deleted, since other threads may be using it.
  bool knows_region = false;
};

Connection Connect(const std::string& bucket, double timeout_s) {
  // The region is never asked of the instance's metadata service, which most clusters lack. Credentials still may be.
  Aws::S3::S3ClientConfiguration config(Aws::Client::ClientConfigurationInitValues{.shouldDisableIMDS = true});
  if (const std::string region = Lookup(CurrentEnvironment(), "AWS_REGION"); !region.empty()) config.region = region;
  config.connectTimeoutMs = config.requestTimeoutMs = std::lround(1000 * std::ceil(timeout_s));
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(/*maxRetries=*/0);
  config.maxConnections = 64;
  config.allowSystemProxy = true;
  config.disableExpectHeader = true;
  config.caFile = CertificateBundle("AWS_CA_BUNDLE");
  // Many other S3 servers refuse the checksums that AWS added in 2025.
  config.checksumConfig.requestChecksumCalculation = Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config.checksumConfig.responseChecksumValidation = Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  config.endpointOverride = Endpoint();
  config.useVirtualAddressing = config.endpointOverride.empty();
  const auto credentials = std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>();
  bool knows_region = true;
  if (config.endpointOverride.empty()) {
    // The bucket need not be in the region that the user works in. Even a refusal names the right one.
    const auto outcome =
        S3Client(credentials, nullptr, config).HeadBucket(Aws::S3::Model::HeadBucketRequest().WithBucket(bucket));
    Aws::Http::HeaderValueCollection headers = outcome.GetError().GetResponseHeaders();
    if (!headers["x-amz-bucket-region"].empty()) config.region = headers["x-amz-bucket-region"];
    knows_region = !absl::IsUnavailable(StatusOfS3(Url(), outcome));
  }
  return {new S3Client(credentials, nullptr, config), knows_region};
}

}  // namespace

const S3Client& S3ClientFor(const Url& url, const Request& request) {
  static absl::Mutex mutex;
  static auto& connections = *new std::map<std::string, Connection>();
  const absl::MutexLock lock(mutex);
  if (connections.empty()) Aws::InitAPI(Aws::SDKOptions());
  Connection& connection = connections[BucketOf(url)];
  if (!connection.knows_region) connection = Connect(BucketOf(url), request.timeout_s);
  return *connection.client;
}

std::string BucketOf(const Url& url) { return url.text().substr(0, url.text().find('/')); }

std::string KeyOf(const Url& url) { return url.text().substr(std::min(BucketOf(url).size() + 1, url.text().size())); }

absl::Status FromS3Error(const Url& url, const Aws::S3::S3Error& error) {
  const std::string& name = error.GetExceptionName();
  if (absl::StrContains(name, "ExpiredToken") || name == "TokenRefreshRequired")
    return BadInput("cannot use ", url, ": the AWS credentials have expired. Renew them, and run the command again.");
  const auto code = static_cast<int>(error.GetResponseCode());
  const std::string text = absl::StrCat(name, name.empty() ? "" : ": ", error.GetMessage(),
                                        code > 0 ? absl::StrCat(" (HTTP status ", code, ")") : "");
  const bool is_refusal = code >= 300 && code < 500 && code != 408 && code != 429 && name != "RequestTimeout";
  if (!is_refusal) return absl::UnavailableError(text);
  return BadInput("cannot use ", url, ": ", text, ". Check the name, the AWS credentials and AWS_REGION.");
}

}  // namespace dalle2
