#include "dalle2/model/vae/openai.h"

#include "absl/strings/str_cat.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

constexpr int kGroups = 4;
constexpr double kMargin = 0.1;  // Pixels keep this far from 0 and 1 (equation 3).

class Bottleneck : public Module {
 public:
  Bottleneck(int64_t in, int64_t out, int64_t blocks, bool decodes) : gain_(1 / static_cast<double>(blocks * blocks)) {
    if (in != out) shortcut_ = Add<Conv2d>("id_path", in, out);
    for (int i = 1; i <= 4; ++i) {
      path_.push_back(Add<Conv2d>(absl::StrCat("res_path.conv_", i), i == 1 ? in : out / 4, i == 4 ? out : out / 4,
                                  ConvOptions{.kernel = i == (decodes ? 1 : 4) ? 1 : 3}));
    }
  }

  at::Tensor Forward(const at::Tensor& x) const {
    at::Tensor h = x;
    for (const Conv2d* convolution : path_) h = convolution->Forward(h.relu());
    return (shortcut_ == nullptr ? x : shortcut_->Forward(x)) + gain_ * h;
  }

 private:
  double gain_;
  const Conv2d* shortcut_ = nullptr;
  std::vector<const Conv2d*> path_;
};

}  // namespace

OpenAiVae::OpenAiVae(const OpenAiVaeConfig& config)
    : Vae({config.vocab_size(), config.n_init(), 1 << (kGroups - 1), 3}),
      codebook_(AddParameter("dec.blocks.input.weight", {config.n_init(), config.vocab_size(), 1, 1}, Init::Normal())) {
  const auto add_groups = [&](Steps& steps, std::string_view half, int64_t in, int64_t last_out) {
    const bool decodes = half == "dec";
    for (int group = 1; group <= kGroups; ++group) {
      const int64_t out = int64_t{config.n_hid()} << (decodes ? kGroups - group : group - 1);
      for (int block = 1; block <= config.n_blk_per_group(); ++block) {
        Append<Bottleneck>(steps, absl::StrCat(half, ".blocks.group_", group, ".block_", block), std::exchange(in, out),
                           out, kGroups * config.n_blk_per_group(), decodes);
      }
      Then(steps, [group, decodes](const at::Tensor& x) {
        if (group == kGroups) return x.relu();
        return decodes ? Doubled(x) : at::max_pool2d(x, 2);
      });
    }
    Append<Conv2d>(steps, absl::StrCat(half, ".blocks.output.conv"), in, last_out);
  };
  encoder_.push_back({"map", [](const at::Tensor& x) { return x * (1 - 2 * kMargin) + kMargin; }});
  Append<Conv2d>(encoder_, "enc.blocks.input", 3, config.n_hid(), ConvOptions{.kernel = 7});
  add_groups(encoder_, "enc", config.n_hid(), config.vocab_size());

  const at::Tensor* bias = AddParameter("dec.blocks.input.bias", {config.n_init()}, Init::Constant(0));
  decoder_.push_back({"dec.blocks.input", [bias](const at::Tensor& x) { return x + bias->view({-1, 1, 1}); }});
  add_groups(decoder_, "dec", config.n_init(), 6);  // The last three are the widths of a distribution.
  Then(decoder_, [](const at::Tensor& x) { return (x.slice(1, 0, 3).sigmoid() - kMargin) / (1 - 2 * kMargin); });
}

}  // namespace dalle2
