// What a batch holds. A batch is a TensorMap whose tensors all have one row for each sample. It has only the keys that
// its model asked for, and these are all the keys there are.
#pragma once

#include <string>
#include <vector>

#include "dalle2/base/torch.h"

namespace dalle2 {
namespace keys {

// From the loader. An image is uint8 [samples, size, size, channels] until ToModelInput has converted it.

inline constexpr const char* kImage = "image";               // float [samples, channels, size, size] in [0, 1]
inline constexpr const char* kClipImage = "clip_image";      // The same at CLIP's size, and never augmented.
inline constexpr const char* kTokens = "tokens";             // int64 [samples, context_length], padded with 0
inline constexpr const char* kTokenCounts = "token_counts";  // int64 [samples], on the host
inline constexpr const char* kCaption = "caption";           // int8 [samples, kCaptionBytes], padded with 0

// From the loader if they are stored, and otherwise from a frozen encoder.

inline constexpr const char* kImageEmbed = "image_embed";        // float [samples, image_embed_dim]
inline constexpr const char* kTextEmbed = "text_embed";          // float [samples, text_embed_dim]
inline constexpr const char* kTextEncodings = "text_encodings";  // float [samples, tokens, text_encoding_dim]
inline constexpr const char* kImageTokens = "image_tokens";      // int64 [samples, side * side], a VAE's codes

// From a frozen T5, or from what `embed` recorded of it: float [samples, 1, text_encoding_dim].

inline constexpr const char* kEmptyTextEncoding = "empty_text_encoding";

// From a frozen VAE, for a model of latents. They are already shifted and scaled. The first two may be stored, and an
// objective trains on what SampleLatent of model/vae/posterior.h makes of them.

inline constexpr const char* kLatent = "latent";               // float [samples, channels, rows, columns]: the mean
inline constexpr const char* kLatentStd = "latent_std";        // Its deviation, if the VAE has a posterior.
inline constexpr const char* kLowresLatent = "lowres_latent";  // The mean for an upsampler's input.

// From a frozen DINOv2, for REPA.

inline constexpr const char* kPatchFeatures = "patch_features";  // float [samples, feature_dim, rows, columns]

// Only when sampling.

inline constexpr const char* kLowresImage = "lowres_image";    // The image that an upsampler enlarges.
inline constexpr const char* kInitNoise = "init_noise";        // Replaces the noise that the seed would give.
inline constexpr const char* kInpaintImage = "inpaint_image";  // An image of any size.
inline constexpr const char* kInpaintKeep = "inpaint_keep";    // bool [samples, 1, size, size]: what to keep of it
inline constexpr const char* kPrimeImage = "prime_image";      // The image whose top DALL-E 1 continues.
inline constexpr const char* kPrimeTokens = "prime_tokens";    // Its VAE codes.
inline constexpr const char* kRankerTokens = "ranker_tokens";  // The prompt, for the CLIP that ranks candidates.
inline constexpr const char* kStartImage =
    "start_image";  // The image that a sampler starts from, at its output's size.
inline constexpr const char* kStartLatent = "start_latent";  // The same, for a latent decoder.

// Of a negative prompt. Each has the shape of the prompt's own, and guidance uses it in place of no condition.

inline constexpr const char* kNegativeTokens = "negative_tokens";
inline constexpr const char* kNegativeImageEmbed = "negative_image_embed";
inline constexpr const char* kNegativeTextEmbed = "negative_text_embed";
inline constexpr const char* kNegativeTextEncodings = "negative_text_encodings";

}  // namespace keys

inline constexpr int64_t kCaptionBytes = 1024;

// Empty if the batch has none. Training batches never do.
std::vector<std::string> CaptionsOf(const TensorMap& batch);

// What the batch has of a negative prompt, under the keys of an ordinary prompt. Empty if it has none.
TensorMap NegativeOf(const TensorMap& batch);

// Converts a batch from the loader for a model: moves it to the device, makes images float and channels-first, counts
// the tokens and drops the captions.
TensorMap ToModelInput(const TensorMap& batch, at::Device device);

}  // namespace dalle2
