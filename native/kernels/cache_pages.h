// The key-value cache of one layer, which `holdall/ops/cache.py` describes.
//
// The kernels that use it have five inputs in a row:
//   k[B, H, S, D], v[B, H, S, E]  the new keys and values.
//   pages[N, H, kPageKeys * (D + E)], dense, in float32 or the bits of float16. A head's part of a page has its keys
//                                 as [D, kPageKeys], ready to be multiplied, and then its values as [kPageKeys, E].
//   table int64[B, n]             position t of a text is in page table[t / kPageKeys % n].
//   start int64[B]                the position of the first new key. Those that fall before 0 do not exist.
// Any numbers will do for the last two.
#pragma once

#include <algorithm>

#include "kernels/codes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"

namespace holdall::HOLDALL_ISA {

// These four move the first `count` lanes to or from the form in which a cache keeps them.
HOLDALL_INLINE Vec<float> load_kept(const float* from, int64_t count) { return load_up_to(from, count); }

HOLDALL_INLINE Vec<float> load_kept(const uint16_t* from, int64_t count) {
  if (count >= kLanes<float>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#endif
  }
  return from_float16(load_codes(from, 1, count));
}

HOLDALL_INLINE void store_kept(float* to, Vec<float> numbers, int64_t count) { store_up_to(to, numbers, count); }

// Rounds to the nearest finite float16, and a tie to the even one.
HOLDALL_INLINE void store_kept(uint16_t* to, Vec<float> numbers, int64_t count) {
  constexpr float kLargest = 65504;
  numbers = numbers > kLargest ? splat(kLargest) : numbers;
  numbers = numbers < -kLargest ? splat(-kLargest) : numbers;
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtps_ph(0xffff, numbers, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  const auto halves = _mm256_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const auto halves = vcvt_f16_f32(numbers);
#else
  typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
  const Words size = (Words)numbers & 0x7fffffff, sign = (Words)numbers >> 16 & 0x8000;
  // Beside a half, a float32 has the spacing of the smallest float16 numbers, so the addition rounds as they need.
  const Words small = (Words)((Vec<float>)size + 0.5f) - (Words)splat(0.5f);
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words bits = size > 0x7f800000 ? Words{} + 0x7e00 : size < (127 - 14) << 23 ? small : normal;
  const auto halves = __builtin_convertvector(bits | sign, Halves);
#endif
  if (count >= kLanes<float>) {
    std::memcpy(to, &halves, sizeof halves);
  } else {
    std::memcpy(to, &halves, count * sizeof *to);
  }
}

// The positions [begin, end) of a text.
struct Positions {
  int64_t begin, end;
};

// Heads are counted across the batch.
class Cache {
 public:
  enum Part { kKeys, kValues };

  explicit Cache(const Operand* inputs)
      : new_(inputs), pages_(inputs[2]), table_(inputs[3]), start_(inputs[4]), heads_(inputs[0].shape[1]) {}

  int64_t features(Part part) const { return new_[part].shape[3]; }
  bool is_empty() const { return pages_.count() == 0 || table_.count() == 0; }

  // Calls body with a number of the type that the pages hold.
  template <class Body>
  void with_stored(Body body) const {
    pages_.dtype == DType::f32 ? body(float{}) : body(uint16_t{});
  }

  // Of the new keys.
  Positions positions(int64_t head) const {
    constexpr int64_t kFurthest = int64_t{1} << 32;
    const int64_t start = read(reinterpret_cast<const int64_t*>(start_.data) + head / heads_ * start_.strides[0]);
    const int64_t count = new_[kKeys].shape[2], begin = std::clamp(start, -count, kFurthest);
    return {begin, begin + count};
  }

  // Where one part of the page with a position starts, in elements.
  int64_t offset(int64_t head, int64_t position, Part part) const {
    const auto* row = reinterpret_cast<const uint64_t*>(table_.data) + head / heads_ * table_.strides[0];
    const int64_t page = read(row + position / kPageKeys % table_.shape[1] * table_.strides[1]) % pages_.shape[0];
    return page * pages_.strides[0] + head % heads_ * pages_.strides[1] + part * kPageKeys * features(kKeys);
  }

  template <class Stored>
  const Stored* at(int64_t head, int64_t position, Part part) const {
    return reinterpret_cast<const Stored*>(pages_.data) + offset(head, position, part);
  }

  // Writes to one part of a page those new rows that belong there. The page starts at the position `first`.
  template <class Stored>
  void put_new(Stored* to, int64_t head, int64_t first, Part part) const {
    constexpr int64_t lanes = kLanes<float>;
    const Operand& rows = new_[part];
    const auto [begin, end] = positions(head);
    const int64_t width = features(part), step = rows.strides[3];
    const float* own =
        reinterpret_cast<const float*>(rows.data) + head / heads_ * rows.strides[0] + head % heads_ * rows.strides[1];
    for (int64_t position = std::max(begin, first); position < std::min(end, first + kPageKeys); ++position) {
      const float* row = own + (position - begin) * rows.strides[2];
      const int64_t slot = position - first;
      for (int64_t feature = 0; feature < width; feature += lanes) {
        const int64_t count = std::min(lanes, width - feature);
        const Vec<float> numbers = load_strided(row + feature * step, step, count);
        if (part == kValues) {
          store_kept(to + slot * width + feature, numbers, count);
          continue;
        }
        Stored kept[lanes];
        store_kept(kept, numbers, lanes);
        for (int64_t lane = 0; lane < count; ++lane) to[(feature + lane) * kPageKeys + slot] = kept[lane];
      }
    }
  }

 private:
  const Operand* new_;
  const Operand &pages_, &table_, &start_;
  const int64_t heads_;
};

}  // namespace holdall::HOLDALL_ISA
