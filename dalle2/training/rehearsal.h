// Makes one device wrong or slow on purpose, as the variable DALLE2_REHEARSE asks. See docs/faults.md.
//
// The variable names a device by its node and by the launcher's local rank. Neither changes when a restart leaves
// devices out, so the fault never moves to another device.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/distributed/job.h"
#include "dalle2/faults/fault_record.h"

namespace dalle2 {

inline constexpr const char* kRehearsalVariable = "DALLE2_REHEARSE";

class Rehearsal {
 public:
  // `text` is such as "flip_gradients,node=n2,local_rank=1,step=30".
  static absl::StatusOr<Rehearsal> Parse(std::string_view text);
  // The variable's rehearsal, if that names this rank. It warns of it. All ranks call it.
  static absl::StatusOr<std::optional<Rehearsal>> OfThisRank(const Job& job);

  // Before each step. `weights` are this rank's pieces of the master weights.
  void BeginStep(int64_t step, const Pieces& weights);
  // Runs a block's forward or backward pass on `device`.
  void Compute(at::Device device, const std::function<void()>& pass);
  // Takes the gradients of a block's parameters.
  void Spoil(Tensors& gradients) const;

 private:
  enum class Kind : std::uint8_t { kFlipWeights, kFlipGradients, kSlow };

  absl::Status Set(std::string_view setting);
  bool Names(const RankPlace& place) const;
  std::string Describe() const;

  Kind kind_ = Kind::kSlow;
  std::string node_;     // Empty: any.
  int local_rank_ = -1;  // -1: any.
  int64_t first_step_ = 1;
  int bit_ = 22;  // The highest of a float's fraction.
  double factor_ = 2;

  int64_t step_ = 0;
  double owed_sleep_s_ = 0;
};

}  // namespace dalle2
