// AWS's own S3 client, set up from the variables and the profile that the AWS CLI reads.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "aws/s3/S3Client.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

// The process has one for each bucket. It makes one attempt at each request, since Storage retries.
const Aws::S3::S3Client& S3ClientFor(const Url& url, const Request& request);

std::string BucketOf(const Url& url);
std::string KeyOf(const Url& url);

// A request about the object at `url`, such as a GetObjectRequest.
template <typename S3Request>
S3Request RequestFor(const Url& url) {
  S3Request request;
  request.SetBucket(BucketOf(url));
  request.SetKey(KeyOf(url));
  return request;
}

absl::Status FromS3Error(const Url& url, const Aws::S3::S3Error& error);

template <typename Outcome>
absl::Status StatusOfS3(const Url& url, const Outcome& outcome) {
  return outcome.IsSuccess() ? absl::OkStatus() : FromS3Error(url, outcome.GetError());
}

}  // namespace dalle2
