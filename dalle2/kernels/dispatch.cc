#include "dalle2/kernels/dispatch.h"

#include <atomic>

namespace dalle2 {
namespace {

thread_local simd::Isa limit = simd::Isa::kAvx512;

std::atomic<bool> only_plain_forms = false;

simd::Isa CurrentIsa() {
  static const simd::Isa best = simd::BestIsa();
  return only_plain_forms ? simd::Isa::kNone : std::min(best, limit);
}

}  // namespace

const simd::Routines* RoutinesFor(const at::Tensor& x) {
  const bool fits =
      x.is_cpu() && x.scalar_type() == at::kFloat && x.numel() > 0 && !at::autocast::is_autocast_enabled(at::kCPU);
  return fits && CurrentIsa() != simd::Isa::kNone ? &CurrentRoutines() : nullptr;
}

IsaLimit::IsaLimit(simd::Isa isa) : before_(std::exchange(limit, isa)) {}
IsaLimit::~IsaLimit() { limit = before_; }

void UseOnlyPlainForms() { only_plain_forms = true; }

bool WantsPlainForms() { return only_plain_forms || limit == simd::Isa::kNone; }

const simd::Routines& CurrentRoutines() { return simd::RoutinesOf(CurrentIsa()); }

}  // namespace dalle2
