// From a DType to a C++ type. Each function calls `body` with a zero of that type.
#pragma once

#include "kernels/simd.h"
#include "runtime/call.h"

namespace holdall::HOLDALL_ISA {

constexpr bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f64; }

template <class Body>
auto with_float(DType dtype, const Body& body) {
  return dtype == DType::f32 ? body(float{}) : body(double{});
}

// The unsigned integer of the same size.
template <class Body>
auto with_bits(int64_t bytes, const Body& body) {
  if (bytes == 4) return body(uint32_t{});
  if (bytes == 8) return body(uint64_t{});
  return bytes == 1 ? body(uint8_t{}) : body(uint16_t{});
}

// For arithmetic that wraps, where an integer's sign does not matter.
template <class Body>
auto with_wrapping(DType dtype, const Body& body) {
  return is_float(dtype) ? with_float(dtype, body) : with_bits(item_bytes(dtype), body);
}

// A bool is given as uint8_t, because its byte may hold anything.
template <class Body>
auto with_number(DType dtype, const Body& body) {
  if (dtype == DType::i8) return body(int8_t{});
  if (dtype == DType::i16) return body(int16_t{});
  if (dtype == DType::i32) return body(int32_t{});
  if (dtype == DType::i64) return body(int64_t{});
  return with_wrapping(dtype, body);
}

template <class T>
HOLDALL_INLINE T* typed(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

template <class T>
HOLDALL_INLINE const T* typed(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

}  // namespace holdall::HOLDALL_ISA
