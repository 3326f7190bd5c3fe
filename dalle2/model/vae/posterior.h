// The latent that a model trains on.
#pragma once

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

// A draw from the VAE's posterior for each sample of the batch: keys::kLatent plus noise of keys::kLatentStd. It is the
// same whether those were stored or have just been computed. With a discrete VAE it is keys::kLatent itself.
at::Tensor SampleLatent(const TensorMap& batch, const Rng& rng);

}  // namespace dalle2
