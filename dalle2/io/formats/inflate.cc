#include "dalle2/io/formats/inflate.h"

#include <zlib.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"

namespace dalle2 {

absl::StatusOr<std::string> Inflate(std::string_view compressed, int64_t most) {
  z_stream stream = {.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(compressed.data())),
                     .avail_in = static_cast<uInt>(compressed.size())};
  constexpr int kEitherHeader = 32;
  if (inflateInit2(&stream, MAX_WBITS + kEitherHeader) != Z_OK) return Failure("out of memory.");
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::string bytes;
  std::array<char, 16384> block;
  for (int result = Z_OK; result != Z_STREAM_END;) {
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = block.size();
    result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) return BadInput("its compressed data is damaged or cut short");
    bytes.append(block.data(), block.size() - stream.avail_out);
    if (std::ssize(bytes) > most) return BadInput("it has over ", FormatBytes(most), " when it is decompressed");
  }
  return bytes;
}

}  // namespace dalle2
