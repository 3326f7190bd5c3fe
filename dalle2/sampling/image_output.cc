#include "dalle2/sampling/image_output.h"

#include <unistd.h>

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/image/image.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/pictures.h"

namespace dalle2 {

namespace {

// A .npy file has no place for a note, so only its header can tell. Ours hold embeddings or images in float32.
bool MayBeOurArray(const Path& file) {
  const std::string start = Storage().Read(Url(file), 0, 4096).value_or("");
  const absl::StatusOr<NpyRows> rows = NpyRows::Open(Url(file), Storage());
  if (!rows.ok()) return start.empty();
  return (rows->shape().size() == 2 || rows->shape().size() == 4) &&
         start.starts_with(EncodeNpyHeader(rows->shape(), sizeof(float)));
}

absl::Status CheckMayReplace(const Path& file, const GenerationRequest& request) {
  for (const Path& input : {request.variations_of, request.upsample, request.prime, request.inpaint, request.mask,
                            request.image_embeds, request.text_embeds, request.text_encodings, request.init_noise}) {
    if (IsSameFile(file, input)) return BadInput(file.string(), " is also an input. Give another name.");
  }
  if (!Exists(file)) return absl::OkStatus();
  if (absl::EqualsIgnoreCase(file.extension().string(), ".npy")) {
    if (MayBeOurArray(file)) return absl::OkStatus();
    return BadInput(file.string(),
                    " is not an array that dalle2 generated, and would be written over. Give another name.");
  }
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file));
  if (bytes.empty() || PngNote(bytes, "Software") == "dalle2") return absl::OkStatus();
  return BadInput(file.string(),
                  " is not an image that dalle2 generated, and would be written over. Give another name.");
}

bool IsNameOfOutput(std::string_view name) {
  return absl::ConsumeSuffix(&name, ".png") && name.size() >= 5 && std::ranges::all_of(name, absl::ascii_isdigit);
}

}  // namespace

absl::StatusOr<ImageOutput> ImageOutput::Open(const Path& path, const GenerationRequest& request) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  const bool one_file = extension == ".png" || extension == ".npy";
  if (extension == ".jpg" || extension == ".jpeg" || extension == ".webp")
    return BadInput("images are written as .png.");
  if (one_file && IsFolder(path)) return BadInput(path.string(), " is a folder. Give another name.");
  const Path folder = one_file ? path.parent_path() : path;
  RETURN_IF_ERROR(MakeFolders(folder));
  if (access(folder.empty() ? "." : folder.c_str(), W_OK) != 0) return FileError("write to", folder, errno);
  if (one_file) {
    RETURN_IF_ERROR(CheckMayReplace(path, request));
  } else {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
    for (const std::string& name : names) {
      if (IsNameOfOutput(name)) RETURN_IF_ERROR(CheckMayReplace(folder / name, request));
    }
  }
  return ImageOutput(path, one_file ? extension : "", request);
}

std::string ImageOutput::PromptOf(int64_t picture) const {
  return DecodeText(request_->prompts[picture / request_->count % request_->prompts.size()]).text;
}

std::map<std::string, std::string> ImageOutput::Notes(int64_t first, int64_t count) const {
  std::map<std::string, std::string> notes = {{"Software", "dalle2"}, {"seed", absl::StrCat(request_->seed)}};
  if (count == 1) notes["index"] = absl::StrCat(first);
  for (int64_t i = first; i < first + count && !request_->prompts.empty(); i += request_->count)
    absl::StrAppend(&notes["prompt"], i == first ? "" : "\n", PromptOf(i));
  const std::vector<std::string>& negatives = request_->negative_prompts;
  if (!negatives.empty()) {
    notes["negative_prompt"] =
        count == 1 ? negatives[first / request_->count % negatives.size()] : absl::StrJoin(negatives, "\n");
  }
  if (!request_->strengths.empty()) notes["strength"] = absl::StrJoin(request_->strengths, ",");
  return notes;
}

absl::Status ImageOutput::Add(int64_t first, const at::Tensor& pictures) {
  count_ += pictures.size(0);
  if (!extension_.empty()) kept_.push_back(pictures);
  for (int64_t i = 0; i < pictures.size(0) && extension_.empty(); ++i) {
    RETURN_IF_ERROR(WritePicture(path_ / absl::StrFormat("%05d.png", first + i), pictures[i], Notes(first + i, 1)));
  }
  return absl::OkStatus();
}

absl::Status ImageOutput::Finish() const {
  const Path next = path_ / absl::StrFormat("%05d.png", count_);
  LOG_IF(WARNING, extension_.empty() && Exists(next))
      << next.string() << " and any images after it are left from an earlier command.";
  if (kept_.empty()) return absl::OkStatus();
  const at::Tensor all = at::cat(kept_).contiguous();
  if (is_array())
    return WriteFileAtomically(path_,
                               EncodeNpy(all.sizes().vec(), {all.data_ptr<float>(), static_cast<size_t>(all.numel())}));
  const int64_t count = all.size(0);
  if (count == 1) return WritePicture(path_, all[0], Notes(0, 1));
  // A row for each condition, where that makes a readable grid.
  const int64_t usual = std::max<int64_t>(8, std::llround(std::sqrt(count)));
  const int64_t columns = request_->count >= 4 && request_->count <= 32 ? request_->count : std::min(count, usual);
  std::vector<std::string> labels;
  for (int64_t i = 0; i < count && !request_->prompts.empty(); ++i) labels.push_back(PromptOf(i));
  return WritePicture(path_, labels.empty() ? MakeGrid(all, columns) : MakeLabelledGrid(all, labels, columns),
                      Notes(0, count));
}

}  // namespace dalle2
