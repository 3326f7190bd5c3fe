#include "dalle2/kernels/simd/routines.h"

namespace dalle2::simd {

Isa BestIsa() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kNone;
  return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") ? Isa::kAvx512 : Isa::kAvx2;
}

const Routines& RoutinesOf(Isa isa) {
  if (isa == Isa::kAvx512) {
    static const Routines wide = {avx512::MakeProducts(), avx512::MakeWinograd(), avx512::MakePointwise()};
    return wide;
  }
  static const Routines narrow = {avx2::MakeProducts(), avx2::MakeWinograd(), avx2::MakePointwise()};
  return narrow;
}

}  // namespace dalle2::simd
