#include "dalle2/tasks/decoder_task.h"

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/data/shapes.h"
#include "dalle2/data/web_dataset.h"
#include "dalle2/distributed/executor.h"
#include "dalle2/io/npy.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"

namespace dalle2 {
namespace {

SampleSpec SpecOf(const UnetConfig& unet) {
  return {unet.channels(), unet.image_embed_dim(), unet.cond_on_text_encodings() ? unet.text_embed_dim() : 0};
}

void RemarkOnLengths(const DecoderConfig& config, const TensorMap& batch) {
  if (!batch.contains("image_embed")) return;
  const at::Tensor lengths = batch.at("image_embed").norm(2, 1);
  if ((lengths - 1).abs().max().item<double>() < 0.01) return;
  LOG(INFO) << "The image embeddings have lengths such as " << lengths.max().item<float>()
            << (config.normalize_image_embeds()
                    ? ", and are scaled to 1. decoder.normalize_image_embeds=false keeps them as they are."
                    : ", and are used as they are. decoder.normalize_image_embeds=true scales them to 1.");
}

// An array of [rows, row_shape...], in which a size of -1 is free. A single row may come without its first dimension.
absl::StatusOr<at::Tensor> ReadRows(std::string_view flag, const Path& path, const std::vector<int64_t>& row_shape) {
  absl::StatusOr<NpyArray> array = ReadNpy(path);
  RETURN_IF_ERROR(At(flag, array.status()));
  std::vector<int64_t> shape = array->shape;
  if (shape.size() == row_shape.size()) shape.insert(shape.begin(), 1);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (shape.empty() || array->values.empty() || !std::ranges::equal(std::span(shape).subspan(1), row_shape, fits)) {
    return BadInput(flag, ": ", path.string(), " has shape ", FormatShape(array->shape),
                    ", and this decoder needs rows of ",
                    absl::StrReplaceAll(FormatShape(row_shape), {{"-1", "tokens"}}), ".");
  }
  at::Tensor rows = at::from_blob(array->values.data(), shape).clone();
  if (const at::Tensor bad = ~rows.isfinite().flatten(1).all(1); bad.any().item<bool>()) {
    return BadInput(flag, ": row ", bad.nonzero()[0].item<int64_t>(), " of ", path.string(),
                    " is not finite. Remove it.");
  }
  return rows;
}

// A row for each picture.
absl::StatusOr<TensorMap> ReadInputs(const Decoder& decoder, const DrawRequest& request) {
  const SampleSpec spec = SpecOf(decoder.config().unet());
  TensorMap inputs;
  const auto condition = [&](const char* name, std::string_view flag, const Path& path,
                             const std::vector<int64_t>& shape) -> absl::Status {
    if (shape.back() == 0)
      return path.empty() ? absl::OkStatus() : BadInput("this decoder takes no ", flag, ". Leave it out.");
    if (path.empty())
      return BadInput("this decoder needs ", flag, ": a .npy file whose last dimension is ", shape.back(), ".");
    ASSIGN_OR_RETURN(const at::Tensor rows, ReadRows(flag, path, shape));
    inputs[name] = rows.repeat_interleave(request.count, 0);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(condition("image_embed", "--image_embeds", request.image_embeds, {spec.image_embed_dim}));
  RETURN_IF_ERROR(condition("text_encodings", "--text_encodings", request.text_encodings, {-1, spec.text_embed_dim}));
  if (!request.init_noise.empty()) {
    ASSIGN_OR_RETURN(inputs["init_noise"], ReadRows("--init_noise", request.init_noise, decoder.shape()));
  }
  for (const auto& [name, rows] : inputs) {
    if (const auto& [first_name, first] = *inputs.begin(); rows.size(0) != first.size(0)) {
      return BadInput(first_name, " gives ", first.size(0), " pictures, and ", name, " gives ", rows.size(0),
                      ". They must agree.");
    }
  }
  return inputs;
}

}  // namespace

absl::StatusOr<Task> MakeDecoderTask(const Config& config, at::Device device) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder,
                   Decoder::Create(config.decoder(), config.data().image_size(), device));
  const SampleSpec spec = SpecOf(decoder->config().unet());
  RETURN_IF_ERROR(CheckDataConfig(config.data(), spec));
  const bool built_in = config.data().url() == kShapesUrl;

  Task task = {.config = config, .network = BuildUnet(decoder->config().unet()), .objective = decoder};
  *task.config.mutable_decoder() = decoder->config();
  task.prepare_data = [built_in](const Path& folder) {
    return built_in ? WriteShapes(folder / "data") : absl::OkStatus();
  };
  task.open_data = [config, spec, built_in](const Path& folder) {
    DataConfig data = config.data();
    if (built_in) data.set_url(folder / "data");
    return OpenWebDataset(data, spec, config.seed());
  };
  task.remark_on = [decoder](const TensorMap& batch) { RemarkOnLengths(decoder->config(), batch); };
  task.draw = [decoder](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return decoder->Draw(batch, rng, infer);
  };
  return task;
}

absl::StatusOr<DecoderLayout> LayOutDecoder(const Config& config) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Decoder> decoder,
                   Decoder::Create(config.decoder(), config.data().image_size(), at::kCPU));
  DecoderLayout layout = {.config = config};
  *layout.config.mutable_decoder() = decoder->config();
  const Network network = BuildUnet(decoder->config().unet());
  for (const auto& [name, parameter] : network.Parameters()) layout.shapes[name] = parameter->shape;
  for (int t = 0; t < config.decoder().diffusion().timesteps(); ++t)
    layout.alpha_bar.push_back(decoder->process().alpha_bar(t));
  return layout;
}

absl::Status DrawWithDecoder(const Config& config, CheckpointReader& checkpoint, const DrawRequest& request,
                             const Job& job, const PictureSink& sink) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Decoder> decoder,
                   Decoder::Create(config.decoder(), config.data().image_size(), job.device));
  ASSIGN_OR_RETURN(const TensorMap inputs, ReadInputs(*decoder, request));
  const Network network = BuildUnet(decoder->config().unet());
  TensorMap weights;
  for (const auto& [name, parameter] : network.Parameters()) {
    weights[name] = parameter->value = at::empty(parameter->shape, job.device);
  }
  ASSIGN_OR_RETURN(const bool averaged, checkpoint.ReadWeights(weights, request.averaged));

  const int64_t pictures = inputs.empty() ? request.count : inputs.begin()->second.size(0);
  LOG(INFO) << "Drawing " << pictures << (pictures == 1 ? " picture" : " pictures") << " with the "
            << (averaged ? "EMA" : "live") << " weights of step " << checkpoint.manifest().step() << ".";
  for (int64_t begin = 0; begin < pictures; begin += request.batch_size) {
    const int64_t end = std::min(begin + request.batch_size, pictures);
    TensorMap batch = ToDevice(SliceBatch(inputs, begin, end), job.device);
    const Rng rng = Rng(request.seed, job.device).Fork("sample").ForSamples(begin, end - begin);
    const auto infer = [&](const TensorMap& values) {
      return Infer(network, values, rng, {job.device, job.precision});
    };
    RETURN_IF_ERROR(sink(begin, decoder->Draw(batch, rng, infer, batch["init_noise"]).cpu()));
  }
  return absl::OkStatus();
}

}  // namespace dalle2
