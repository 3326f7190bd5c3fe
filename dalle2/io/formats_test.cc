// The files in testdata/ come from NumPy, Pillow and Python's tarfile, through tools/write_format_samples.py.

#include <numeric>

#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/safetensors.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using Members = std::vector<std::pair<std::string, std::string>>;

Path Sample(const std::string& name) { return "dalle2/io/testdata/" + name; }

Path FileWith(std::string_view contents) {
  const Path path = NewFolder() / "file";
  Put(path, contents);
  return path;
}

TEST(NpyTest, ReadsEveryFloatType) {
  for (const char* name : {"float16.npy", "float32.npy", "float64.npy", "fortran.npy"}) {
    ASSERT_OK_AND_ASSIGN(const NpyRows rows, NpyRows::Open(Url(Sample(name)), Storage()));
    EXPECT_THAT(rows.shape(), ElementsAre(4, 3));
    EXPECT_THAT(rows.Read(2).value(), ElementsAre(0.5, 0.75, 1)) << name;
  }
}

TEST(NpyTest, FortranOrderGivesTheSameValues) {
  const std::vector<float> values = ReadNpy(Sample("float32.npy"))->values;
  EXPECT_EQ(ReadNpy(Sample("fortran.npy"))->values, values);
  EXPECT_EQ(ReadNpy(Sample("fortran_3d.npy"))->values, values);
  ASSERT_OK_AND_ASSIGN(NpyRows rows, NpyRows::Open(Url(Sample("fortran_3d.npy")), Storage()));
  EXPECT_EQ(rows.ReadBuffered(1).value(), std::vector(values.begin() + 6, values.end()));
}

TEST(NpyTest, ARemoteFileIsReadInBlocksAndNeverWhole) {
  WebServer server;
  std::vector<float> values(1 << 20);
  std::iota(values.begin(), values.end(), 0);
  server.Put("/a.npy", EncodeNpy(std::vector<int64_t>{4096, 256}, values));
  ASSERT_OK_AND_ASSIGN(NpyRows rows, NpyRows::Open(Url::Parse(server.url() + "/a.npy").value(), Storage()));
  for (const int64_t row : {0, 511, 512, 510, 600}) EXPECT_EQ(rows.ReadBuffered(row).value().at(0), 256 * row);
  // The size, the header, and two blocks of 512 rows.
  ASSERT_EQ(server.requests().size(), 4);
  EXPECT_THAT(server.requests().back(), testing::HasSubstr("bytes=524416-1048703"));
}

TEST(JsonTest, ReadsWhatPythonWrites) {
  ASSERT_OK_AND_ASSIGN(const nlohmann::json json,
                       ParseShallowJson(R"([NaN, -Infinity, "a\ud83d", "\ud83d\ude00\ude00", "\\ud83d NaN"])"));
  EXPECT_EQ(json, nlohmann::json::array({nullptr, nullptr, "a\uFFFD", "\U0001F600\uFFFD", R"(\ud83d NaN)"}));
}

TEST(JsonTest, WholeNumbersAreNeverTruncated) {
  using Json = nlohmann::json;
  EXPECT_THAT(GetInt64List(Json::parse("[4, 4.0, -1e3, 9223372036854775807]")), ElementsAre(4, 4, -1000, INT64_MAX));
  for (const char* text : {"4.5", "1e25", "-1e25", "9223372036854775808", "9223372036854775808.0", "null", "\"4\""}) {
    EXPECT_THROW(GetInt64(Json::parse(text)), Json::exception) << text;
  }
  EXPECT_EQ(GetInt(Json::parse("-2147483648")), INT32_MIN);
  EXPECT_THROW(GetInt(Json::parse("4294967310")), Json::exception);
  EXPECT_THROW(GetInt64List(Json::parse("4")), Json::exception);
}

TEST(SafetensorsTest, RefusesSizesThatAreNotWholeNumbers) {
  const auto open = [](std::string_view shape, std::string_view end) {
    const std::string header =
        absl::StrCat(R"({"a": {"dtype": "U8", "shape": [)", shape, R"(], "data_offsets": [0, )", end, "]}}");
    const uint64_t length = header.size();
    const std::string prefix(reinterpret_cast<const char*>(&length), sizeof length);
    return OpenSafetensors(FileWith(prefix + header + "abc")).status();
  };
  EXPECT_TRUE(open("3", "3").ok());
  for (const char* number : {"3.5", "9999999999999999999999998"}) {
    EXPECT_THAT(open(number, "3").message(), testing::HasSubstr("has a damaged safetensors header")) << number;
    EXPECT_THAT(open("3", number).message(), testing::HasSubstr("has a damaged safetensors header")) << number;
  }
}

TEST(NpyTest, WritesWhatNumpyWrites) {
  ASSERT_OK_AND_ASSIGN(const NpyArray array, ReadNpy(Sample("float64.npy")));
  EXPECT_EQ(EncodeNpy(array.shape, array.values), Contents(Sample("float32.npy")));
}

TEST(NpyTest, RefusesWhatItWouldMisread) {
  EXPECT_THAT(ReadNpy(Sample("int64.npy")), IsBadInput("astype"));
  EXPECT_THAT(ReadNpy(Sample("grey.jpg")), IsBadInput("grey.jpg: it is not a .npy file"));
}

TEST(NpyTest, ACutFileOffersOnlyItsWholeRows) {
  const std::string bytes = Contents(Sample("float32.npy"));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(DecodeNpy(bytes.substr(0, size)), IsBadInput("cut short")) << size;
  }
  EXPECT_EQ(NpyRows::Open(Url(FileWith(bytes.substr(0, bytes.size() - 13))), Storage()).value().whole_rows(), 2);
}

void ExpectHalves(const std::string& name, const std::vector<int>& left, const std::vector<int>& right) {
  ASSERT_OK_AND_ASSIGN(const Image image, DecodeImage(Contents(Sample(name))));
  ASSERT_EQ(image.width, 32);
  ASSERT_EQ(image.height, 16);
  for (int c = 0; c < 3; ++c) {
    EXPECT_NEAR(image.pixels[3 * (8 * 32 + 4) + c], left[c], 3) << name;
    EXPECT_NEAR(image.pixels[3 * (8 * 32 + 28) + c], right[c], 3) << name;
  }
}

TEST(ImageTest, DecodesEachKindToRgb) {
  for (const char* name : {"baseline.jpg", "progressive.jpg", "cmyk.jpg", "palette.png", "lossless.webp", "rgb.bmp",
                           "palette.bmp", "lzw.tiff", "turned.tiff", "animated.gif", "exif_in_text.png"}) {
    ExpectHalves(name, {240, 120, 20}, {20, 60, 200});
  }
  for (const char* name : {"grey.jpg", "grey16.png"}) ExpectHalves(name, {144, 144, 144}, {64, 64, 64});
  for (const char* name :
       {"transparent.png", "transparent_palette.png", "transparent.webp", "transparent.tiff", "transparent.gif"})
    ExpectHalves(name, {240, 120, 20}, {255, 255, 255});
  // Half opaque, over white.
  ExpectHalves("grey_and_alpha.tiff", {177, 177, 177}, {177, 177, 177});
  EXPECT_EQ(ToGrey(DecodeImage(Contents(Sample("palette.png"))).value()).pixels[0], 144);
}

TEST(ImageTest, RefusesCutPicturesAndWebPages) {
  for (const char* name : {"baseline.jpg", "progressive.jpg", "transparent.png", "lossless.webp", "rgb.bmp",
                           "turned.tiff", "transparent.gif"}) {
    const std::string bytes = Contents(Sample(name));
    EXPECT_THAT(DecodeImage(bytes.substr(0, bytes.size() - 24)),
                testing::AnyOf(IsBadInput("damaged"), IsBadInput("cut short")))
        << name;
  }
  EXPECT_THAT(DecodeImage("<html>403</html>"), IsBadInput("not a JPEG"));
}

TEST(ImageTest, StrayBytesAreHarmlessAndHideNoCut) {
  std::string bytes = Contents(Sample("baseline.jpg"));
  bytes.insert(bytes.find("\xFF\xDA"), "stray");
  EXPECT_EQ(DecodeImage(bytes).value().pixels, DecodeImage(Contents(Sample("baseline.jpg"))).value().pixels);
  EXPECT_THAT(DecodeImage(bytes.substr(0, bytes.size() - 24)), IsBadInput("cut short"));
}

TEST(ImageTest, AFaultyColourProfileIsHarmless) {
  std::string bytes = Contents(Sample("baseline.jpg"));
  const std::string profile("\xFF\xE2\0\x11ICC_PROFILE\0\1\1x", 19);
  EXPECT_EQ(DecodeImage(bytes.insert(2, profile + profile)).value().pixels,
            DecodeImage(Contents(Sample("baseline.jpg"))).value().pixels);
}

TEST(ImageTest, AJpegNeverGetsTheTablesOfTheOneBefore) {
  const std::string sound = Contents(Sample("baseline.jpg"));
  ASSERT_OK(DecodeImage(sound));
  std::string lacking = sound;
  EXPECT_THAT(DecodeImage(lacking.erase(lacking.rfind("\xFF\xDB"), 69)), IsBadInput("damaged"));
}

TEST(ImageTest, RefusesAHeaderThatClaimsGigapixels) {
  std::string bytes = Contents(Sample("baseline.jpg"));
  bytes.replace(bytes.find("\xFF\xC0") + 5, 4, "\xF0\x01\xF0\x01");
  EXPECT_THAT(DecodeImage(bytes).status().ToString(), testing::HasSubstr("61441x61441"));
}

// The mean of the squares of `side` pixels in `box`.
std::vector<double> Averaged(const Image& image, const Box& box, int side) {
  std::vector<double> means(3 * (box.width / side) * (box.height / side));
  for (int y = 0; y < box.height; ++y) {
    for (int x = 0; x < 3 * box.width; ++x) {
      means[3 * (y / side * (box.width / side) + x / 3 / side) + x % 3] +=
          image.pixels[3 * ((box.top + y) * image.width + box.left) + x] / (1.0 * side * side);
    }
  }
  return means;
}

TEST(ImageTest, ABoxOfATurnedPictureIsWhatPillowShowsAtAnyScale) {
  const Box box = {16, 8, 16, 24};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const std::string png = Contents(Sample(absl::StrCat("upright", orientation, ".png")));
    for (const std::string& bytes : {Contents(Sample(absl::StrCat("turned", orientation, ".jpg"))), png}) {
      ASSERT_OK_AND_ASSIGN(const EncodedImage encoded, EncodedImage::Open(bytes));
      EXPECT_EQ(encoded.width(), orientation > 4 ? 40 : 56);
      for (const int least_side : {16, 4, 2}) {
        ASSERT_OK_AND_ASSIGN(const Image part, encoded.Decode(box, least_side));
        ASSERT_GE(part.width, least_side);
        EXPECT_THAT(Averaged(part, {0, 0, part.width, part.height}, 1),
                    testing::Pointwise(testing::DoubleNear(least_side == 16 ? 1 : 4),
                                       Averaged(DecodeImage(png).value(), box, 16 / part.width)))
            << orientation << " " << least_side;
      }
    }
  }
}

absl::Status ReadAll(const Path& path, Members& members) {
  ASSIGN_OR_RETURN(const auto reader, TarReader::Open(Storage().Open(Url(path)).value()));
  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<std::string> name, reader->Next());
    if (!name) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::string contents, reader->Read(reader->size()));
    members.emplace_back(*name, contents);
  }
}

TEST(TarTest, ReadsCompressedArchivesWithLongAndAccentedNames) {
  for (const char* name : {"gnu_gzip.tar", "pax_gzip.tar"}) {
    Members members;
    EXPECT_OK(ReadAll(Sample(name), members));
    EXPECT_THAT(members, ElementsAre(Pair(testing::SizeIs(171), "first"), Pair("café.txt", "second")));
  }
}

TEST(TarTest, ReadsArchivesThatWereJoined) {
  Members members;
  EXPECT_OK(ReadAll(FileWith(EncodeTar({{"a.txt", "a"}}) + EncodeTar({{"b.txt", "b"}})), members));
  EXPECT_THAT(members, ElementsAre(Pair("a.txt", "a"), Pair("b.txt", "b")));
}

TEST(TarTest, NoticesACutAnywhereBeforeTheEndMarker) {
  const std::string bytes = EncodeTar({{"a.txt", std::string(600, 'a')}, {"b.txt", "b"}});
  for (const size_t size : {0, 100, 512, 900, 1536, 1700, 2048, 2560}) {
    Members members;
    EXPECT_TRUE(absl::IsDataLoss(ReadAll(FileWith(bytes.substr(0, size)), members))) << size;
    EXPECT_EQ(members.size(), (size >= 1536 ? 1 : 0) + (size > 2048 ? 1 : 0)) << size;
  }
}

}  // namespace
}  // namespace dalle2
