#include "dalle2/testing/fuzz_targets.h"

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "dalle2/base/logging.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/pickle.h"
#include "dalle2/io/formats/safetensors.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

Path AsFile(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  CHECK_EQ(ftruncate(descriptor, 0), 0);
  CHECK_EQ(pwrite(descriptor, bytes.data(), bytes.size(), 0), std::ssize(bytes));
  return absl::StrCat("/proc/self/fd/", descriptor);
}

void Tar(std::string_view bytes) {
  const auto reader = TarReader::Open(Storage().Open(Url(AsFile(bytes))).value());
  for (int members = 0; reader.ok() && members < 100 && (*reader)->Next().value_or(std::nullopt); ++members) {
    const absl::StatusOr<std::string> contents = (*reader)->Read(1 << 20);
    if (!contents.ok()) return;
    CHECK_LE(contents->size(), 1U << 20);
  }
}

void Npy(std::string_view bytes) {
  if (const absl::StatusOr<NpyArray> array = DecodeNpy(bytes); array.ok()) {
    CHECK_EQ(std::ssize(array->values),
             std::accumulate(array->shape.begin(), array->shape.end(), int64_t{1}, std::multiplies<>()));
  }
  const absl::StatusOr<NpyRows> rows = NpyRows::Open(Url(AsFile(bytes)), Storage());
  if (rows.ok() && rows->whole_rows() > 0) CHECK(rows->Read(rows->whole_rows() - 1).ok());
}

void Safetensors(std::string_view bytes) {
  const absl::StatusOr<SafetensorsFile> file = OpenSafetensors(AsFile(bytes));
  if (!file.ok()) return;
  for (const auto& [key, entry] : file->entries) {
    std::string contents(entry.bytes, 0);
    CHECK(file->file.ReadAt(entry.offset, entry.bytes, contents.data()).ok());
  }
}

void Unpickle(std::string_view bytes) {
  const absl::StatusOr<Pickle> pickle = Pickle::Parse(bytes);
  if (pickle.ok()) CHECK_LE(pickle->root()["a"].Item(0).text.size(), 2 * bytes.size() + 600);
}

void Picture(std::string_view bytes) {
  const absl::StatusOr<EncodedImage> image = EncodedImage::Open(bytes, 1 << 20);
  if (!image.ok()) return;
  for (const int side : {1, 1000}) {
    const int left = image->width() / 3;
    const absl::StatusOr<Image> pixels = image->Decode({left, 0, image->width() - left, image->height()}, side);
    if (pixels.ok())
      CHECK(pixels->width > 0 && pixels->height > 0 &&
            std::ssize(pixels->pixels) == 3 * pixels->width * pixels->height);
  }
}

}  // namespace

const std::map<std::string, FuzzTarget>& FuzzTargets() {
  static const std::map<std::string, FuzzTarget> targets = {
      {"tar", Tar}, {"npy", Npy}, {"safetensors", Safetensors}, {"pickle", Unpickle}, {"picture", Picture}};
  return targets;
}

}  // namespace dalle2
