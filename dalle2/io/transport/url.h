// The name of a file or a folder, local or remote.
//
// Only Parse makes a command or a remote name out of text, and only what the user typed may be given to it. Names from
// listings and data files are joined to a Url, or made local ones, so they can never become shell code.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

class Url {
 public:
  enum class Scheme { kFile, kHttp, kS3, kPipe, kHub };

  Url() = default;
  // A local file, whatever its name looks like.
  explicit Url(const Path& path) : text_(path) {}
  // A path, file://, http(s)://, s3://, hf:// or pipe:COMMAND.
  static absl::StatusOr<Url> Parse(std::string_view typed);

  Scheme scheme() const { return scheme_; }
  bool is_local() const { return scheme_ == Scheme::kFile; }
  bool can_list() const { return scheme_ != Scheme::kHttp && scheme_ != Scheme::kPipe; }
  bool empty() const { return text_.empty(); }
  // The path, the whole http(s) URL, what follows s3:// or hf://, or the command. It may hold credentials.
  const std::string& text() const { return text_; }
  Url WithText(std::string text) const { return {scheme_, std::move(text)}; }

  // The last part of the path. A command's is that of the file that it seems to read.
  std::string name() const;
  // A command has neither of these two.
  Url parent() const;
  Url operator/(std::string_view relative) const;

  // For messages and checkpoints: what may be a credential is replaced by ***.
  std::string Shown() const;
  // `output` of this URL's command or server, without the words that Shown hides.
  std::string WithoutSecrets(std::string output) const;

  template <typename Sink>
  friend void AbslStringify(Sink& sink, const Url& url) {
    sink.Append(url.Shown());
  }

 private:
  Url(Scheme scheme, std::string text) : scheme_(scheme), text_(std::move(text)) {}

  Scheme scheme_ = Scheme::kFile;
  std::string text_;
};

// Url::Shown for text that need not parse.
std::string WithoutCredentials(std::string_view typed);

}  // namespace dalle2
