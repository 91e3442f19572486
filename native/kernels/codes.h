// Numbers that are stored in fewer than 32 bits, read one to each lane of a vector.
#pragma once

#include "kernels/simd.h"

namespace holdall::HOLDALL_ISA {

using Words = Vec<int32_t>;

// The first `count` of a vector's worth of codes that lie `stride` apart, and zeros in the other lanes.
template <class Code>
HOLDALL_INLINE Words load_codes(const Code* from, int64_t stride, int64_t count) {
  constexpr int lanes = kLanes<int32_t>;
  if (stride != 1 || count < lanes) {
    Words words{};
    for (int lane = 0; lane < lanes && lane < count; ++lane) words[lane] = read(from + lane * stride);
    return words;
  }
  typedef Code Narrow __attribute__((vector_size(lanes * sizeof(Code))));
  Narrow codes;
  std::memcpy(&codes, static_cast<const void*>(from), sizeof codes);
  // GCC makes several instructions of each of these conversions.
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<Code, int8_t>) return (Words)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
  if constexpr (std::is_same_v<Code, uint8_t>) return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
  if constexpr (std::is_same_v<Code, uint16_t>) return (Words)_mm256_cvtepu16_epi32((__m128i)codes);
#endif
  return __builtin_convertvector(codes, Words);
}

HOLDALL_INLINE Vec<float> as_floats(Words whole) { return __builtin_convertvector(whole, Vec<float>); }

// These two read the low half of each lane.
HOLDALL_INLINE Vec<float> from_bfloat16(Words bits) { return (Vec<float>)(bits << 16); }

// The smallest numbers go through integers, because the processor is told to read denormals as zero.
HOLDALL_INLINE Vec<float> from_float16(Words bits) {
  constexpr int32_t kRebias = (127 - 15) << 23;
  const Words size = bits & 0x7fff, normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
  return (Vec<float>)((size < 0x400 ? (Words)(as_floats(size) * 0x1p-24f) : normal) | (bits >> 15) << 31);
}

}  // namespace holdall::HOLDALL_ISA
