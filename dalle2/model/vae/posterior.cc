#include "dalle2/model/vae/posterior.h"

#include "dalle2/data/batch.h"

namespace dalle2 {

at::Tensor SampleLatent(const TensorMap& batch, const Rng& rng) {
  const at::Tensor& mean = batch.at(keys::kLatent);
  if (!batch.contains(keys::kLatentStd)) return mean;
  return at::addcmul(mean, batch.at(keys::kLatentStd), rng.Fork("posterior").Normal(mean.sizes().slice(1)));
}

}  // namespace dalle2
