#include "dalle2/kernels/gpu/updates.h"

#include "dalle2/kernels/gpu/call.h"

namespace dalle2::gpu {
namespace {

// Whether it is a convolution's weight whose memory is not in row-major order, but channels-last.
bool IsPermuted(const at::Tensor& tensor) {
  return tensor.dim() == 4 && !tensor.is_contiguous() && tensor.is_contiguous(at::MemoryFormat::ChannelsLast);
}

bool HasKnownLayout(const at::Tensor& tensor) { return tensor.is_contiguous() || IsPermuted(tensor); }

int Channels(const at::Tensor& weight) { return weight.size(1); }
int Taps(const at::Tensor& weight) { return weight.size(2) * weight.size(3); }

// Up to kMaxSpans pairs.
class CopyLaunch {
 public:
  CopyLaunch(at::Device device, Write write) : call_(device) { kernel_.adds = write == Write::kAdd; }

  bool full() const { return kernel_.count == CopySpans::kMaxSpans; }

  void Add(const at::Tensor& to, const at::Tensor& from) {
    CopySpan& span = kernel_.spans[kernel_.count++];
    span = {call_.Dense(to), call_.Dense(from), to.numel(), blocks_, 1, 1};
    if (from.defined() && IsPermuted(to) != IsPermuted(from)) {
      span.rows = IsPermuted(to) ? Taps(to) : Channels(to);
      span.columns = IsPermuted(to) ? Channels(to) : Taps(to);
    }
    if (kernel_.adds) call_.AddBytes(to.nbytes());
    blocks_ += Call::CeilDivide(to.numel(), kSpanBlock);
  }

  void Launch() const { call_.Launch(kernel_, {blocks_, kSpanThreads}); }

 private:
  Call call_;
  CopySpans kernel_ = {};
  int64_t blocks_ = 0;
};

// A foreach operator takes a list in one kernel, if each pair in it has the same strides. Other pairs go by themselves.
class PlainCopies {
 public:
  explicit PlainCopies(Write write) : adds_(write == Write::kAdd) {}

  void Add(const at::Tensor& to, const at::Tensor& from) {
    if (!from.defined()) {
      to.zero_();
    } else if (to.is_contiguous() && from.is_contiguous()) {
      to_.push_back(to.view(-1));
      from_.push_back(from.view(-1));
    } else if (adds_) {
      to.add_(from);
    } else {
      to.copy_(from);
    }
  }

  void Finish() const {
    if (to_.empty()) return;
    if (adds_) {
      at::_foreach_add_(to_, from_);
    } else {
      at::_foreach_copy_(to_, from_);
    }
  }

 private:
  bool adds_;
  Tensors to_;
  Tensors from_;
};

}  // namespace

void CopyEach(const Tensors& to, const Tensors& from, Write write) {
  std::optional<CopyLaunch> launch;
  PlainCopies plain(write);
  for (size_t i = 0; i < to.size(); ++i) {
    const bool zeros = !from.at(i).defined();
    TORCH_CHECK(zeros || to[i].sizes() == from[i].sizes());
    if (to[i].numel() == 0 || (zeros && write == Write::kAdd)) continue;
    if (!Uses(kCopy, to[i]) || !HasKnownLayout(to[i]) || (!zeros && !HasKnownLayout(from[i]))) {
      plain.Add(to[i], from[i]);
      continue;
    }
    if (!launch) launch.emplace(to[i].device(), write);
    launch->Add(to[i], from[i]);
    if (!launch->full()) continue;
    launch->Launch();
    launch.reset();
  }
  if (launch) launch->Launch();
  plain.Finish();
}

FusedAdamW::FusedAdamW(std::vector<Span> spans) : spans_(std::move(spans)) {
  std::erase_if(spans_, [](const Span& span) { return span.weights.numel() == 0; });
  if (spans_.empty()) return;
  const at::Device device = spans_[0].weights.device();
  std::vector<AdamWSpan> table;
  table.reserve(spans_.size());
  for (const Span& span : spans_) {
    const int64_t size = span.weights.numel();
    for (const at::Tensor& other : {span.gradients, span.first_moments, span.second_moments, span.averages, span.copy})
      TORCH_CHECK(!other.defined() || (other.numel() == size && HasKnownLayout(other)));
    const bool permutes = span.copy.defined() && IsPermuted(span.copy);
    Call call(device);
    table.push_back({.weights = call.Dense(span.weights),
                     .gradients = call.Dense(span.gradients),
                     .first_moments = call.Dense(span.first_moments),
                     .second_moments = call.Dense(span.second_moments),
                     .averages = call.Dense(span.averages),
                     .copy = call.Dense(span.copy),
                     .size = size,
                     .first_block = blocks_,
                     .rows = permutes ? Channels(span.copy) : 1,
                     .columns = permutes ? Taps(span.copy) : 1,
                     .decays = span.decays});
    blocks_ += Call::CeilDivide(size, kSpanBlock);
    // It reads four arrays and writes three.
    bytes_ += 7 * span.weights.nbytes() + (span.copy.defined() ? span.copy.nbytes() : 0);
    ema_bytes_ += span.averages.defined() ? 2 * span.averages.nbytes() : 0;
  }
  const auto bytes = static_cast<int64_t>(table.size() * sizeof(AdamWSpan));
  table_ = ToDevice(at::from_blob(table.data(), {bytes}, at::kByte).clone(), device);
}

void FusedAdamW::Run(const Step& step) const {
  if (spans_.empty()) return;
  Call call(table_.device());
  call.AddBytes(bytes_ + (step.ema_decay < 1 ? ema_bytes_ : 0));
  const AdamWStep kernel = {.spans = static_cast<const AdamWSpan*>(table_.const_data_ptr()),
                            .count = static_cast<int>(spans_.size()),
                            .skipped = call.Floats(step.skipped),
                            .divisor = call.Floats(step.divisor),
                            .updates = call.Floats(step.updates),
                            .lr = static_cast<float>(step.lr),
                            .decay = static_cast<float>(step.lr * step.weight_decay),
                            .first_rate = static_cast<float>(1 - step.beta1),
                            .second_rate = static_cast<float>(1 - step.beta2),
                            .epsilon = static_cast<float>(step.epsilon),
                            .ema_rate = static_cast<float>(1 - step.ema_decay)};
  call.Launch(kernel, {blocks_, kSpanThreads});
}

}  // namespace dalle2::gpu
