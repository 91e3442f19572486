// Random numbers as a hash of a key and a counter, so that any kernel can draw any of them again.
#pragma once

#include <limits>

#include "kernels/simd.h"

namespace holdall::HOLDALL_ISA {

// The SplitMix64 finaliser: every bit of the result depends on every bit of the argument.
HOLDALL_INLINE uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A number in [0, 1).
template <class T>
HOLDALL_INLINE T uniform(uint64_t counter, uint64_t key) {
  constexpr int kDigits = std::numeric_limits<T>::digits;
  using Whole = std::conditional_t<(kDigits < 32), int32_t, int64_t>;
  const uint64_t bits = mix(mix(key) + (counter + 1) * 0x9e3779b97f4a7c15);
  return T(Whole(bits >> (64 - kDigits))) * (T{1} / T(uint64_t{1} << kDigits));
}

}  // namespace holdall::HOLDALL_ISA
