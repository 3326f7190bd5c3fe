// The dVAE of Ramesh et al. (2021, appendix A). Its names are dalle-pytorch's, but that `w` and `b` are spelt out.
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

class OpenAiVae : public Vae {
 public:
  explicit OpenAiVae(const OpenAiVaeConfig& config);

 private:
  at::Tensor Codebook() const override { return codebook_->flatten(1).t(); }

  const at::Tensor* codebook_;  // The decoder's first convolution, whose input is one-hot.
};

}  // namespace dalle2
