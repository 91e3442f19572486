// One vector type for every instruction set. All loads and stores accept any alignment.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HOLDALL_INLINE inline __attribute__((always_inline))

// An array of vectors stays in registers only if every loop over it is unrolled.
#define HOLDALL_UNROLL _Pragma("GCC unroll 16")

namespace holdall::HOLDALL_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

constexpr int64_t ceil_div(int64_t count, int64_t piece) { return (count + piece - 1) / piece; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return ceil_div(count, multiple) * multiple; }

template <class T>
HOLDALL_INLINE T read(const T* from) {
  T value;
  std::memcpy(&value, static_cast<const void*>(from), sizeof value);
  return value;
}

template <class T>
HOLDALL_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Subtracting keeps the sign of a zero.
}

template <class T>
HOLDALL_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, static_cast<const void*>(from), sizeof vector);
  return vector;
}

template <class T>
HOLDALL_INLINE void store(T* to, Vec<T> vector) {
  std::memcpy(static_cast<void*>(to), &vector, sizeof vector);
}

#if defined(__AVX512F__)
HOLDALL_INLINE __mmask16 first_lanes(int64_t count) {
  return count >= 16 ? 0xffff : count <= 0 ? 0 : (1u << count) - 1;
}
#endif

// The first `count` lanes, from 0 to all of them, and `fill` in the rest. No byte beyond them is touched.
template <class T>
HOLDALL_INLINE Vec<T> load_some(const T* from, int64_t count, T fill = 0) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_loadu_ps(splat(fill), first_lanes(count), from);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    const Vec<int32_t> wanted = Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count);
    return wanted ? Vec<float>(_mm256_maskload_ps(from, (__m256i)wanted)) : splat(fill);
  }
#endif
  Vec<T> vector = splat(fill);
  for (int lane = 0; lane < kLanes<T> && lane < count; ++lane) vector[lane] = read(from + lane);
  return vector;
}

template <class T>
HOLDALL_INLINE void store_some(T* to, Vec<T> vector, int64_t count) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_storeu_ps(to, first_lanes(count), vector);
#endif
  for (int lane = 0; lane < kLanes<T> && lane < count; ++lane) to[lane] = vector[lane];
}

template <class T>
HOLDALL_INLINE Vec<T> load_up_to(const T* from, int64_t count, T fill = 0) {
  return count >= kLanes<T> ? load(from) : load_some(from, count, fill);
}

template <class T>
HOLDALL_INLINE void store_up_to(T* to, Vec<T> vector, int64_t count) {
  if (count >= kLanes<T>) return store(to, vector);
  store_some(to, vector, count);
}

// Lane i of the result is lane picks[i] of the vector.
template <class V>
HOLDALL_INLINE V permute(V vector, decltype(V{} < V{}) picks) {
#if defined(__clang__)
  V result;
  for (size_t lane = 0; lane < sizeof(V) / sizeof(vector[0]); ++lane) result[lane] = vector[picks[lane]];
  return result;
#else
  return __builtin_shuffle(vector, picks);
#endif
}

// a * b + c, rounded once wherever the instruction set can.
template <class V>
HOLDALL_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<V, Vec<float>>;
  [[maybe_unused]] constexpr bool twice = std::is_same_v<V, Vec<double>>;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_fmadd_ps(a, b, c);
  if constexpr (twice) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_fmadd_ps(a, b, c);
  if constexpr (twice) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (single) return vfmaq_f32(c, a, b);
  if constexpr (twice) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

// Folds the lanes in halves, always in the same order. `combine` takes two vectors or two numbers.
template <class T, int Bytes = kVectorBytes, class V, class Combine>
HOLDALL_INLINE T fold_lanes(V vector, Combine combine) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return combine(T(vector[0]), T(vector[1]));
  } else {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half low, high;
    std::memcpy(&low, &vector, sizeof low);
    std::memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof low, sizeof high);
    return fold_lanes<T, Bytes / 2>(combine(low, high), combine);
  }
}

template <class T>
HOLDALL_INLINE T sum_lanes(Vec<T> vector) {
  return fold_lanes<T>(vector, [](auto a, auto b) { return a + b; });
}

template <class T>
HOLDALL_INLINE T max_lanes(Vec<T> vector) {
  return fold_lanes<T>(vector, [](auto a, auto b) { return a > b ? a : b; });
}

}  // namespace holdall::HOLDALL_ISA
