#include "kernels/map_routines.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numbers>
#include <utility>

#include "kernels/codes.h"
#include "kernels/dtypes.h"
#include "kernels/random.h"
#include "kernels/vector_math.h"

#if defined(__clang__)
#define HOLDALL_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define HOLDALL_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif

namespace holdall::HOLDALL_ISA {
namespace {

using Bool = uint8_t;

enum class Pace {
  vectors,    // The function takes and gives whole vectors of one type.
  elements,   // It takes numbers, and is simple enough for the compiler to vectorise.
  one_by_one  // It is slow, so it is called no more often than needed.
};

template <Pace kPace, class Function, class Result, class... Operands>
HOLDALL_INLINE void apply_to_group(Result* result, [[maybe_unused]] int64_t wanted, const Operands*... operands) {
  if constexpr (kPace == Pace::vectors) {
    // The result may lie on an operand. Storing last lets the compiler weave the vectors' long chains together.
    constexpr int kWoven = 4, lanes = kLanes<Result>, count = std::min<int>(kWoven, kMapGroup / lanes);
    for (int64_t at = 0; at < kMapGroup; at += count * lanes) {
      Vec<Result> results[count];
      HOLDALL_UNROLL
      for (int each = 0; each < count; ++each) results[each] = Function{}(load(operands + at + each * lanes)...);
      HOLDALL_UNROLL
      for (int each = 0; each < count; ++each) store(result + at + each * lanes, results[each]);
    }
  } else if constexpr (kPace == Pace::elements) {
    HOLDALL_INDEPENDENT
    for (int64_t at = 0; at < kMapGroup; ++at) result[at] = Function{}(read(operands + at)...);
  } else {
    for (int64_t at = 0; at < std::min(wanted, kMapGroup); ++at) result[at] = Function{}(read(operands + at)...);
  }
}

template <Pace kPace, class Function, class Result, class... Operands>
__attribute__((flatten)) void apply(const MapStep& shared_step, std::byte* const* places, int64_t count) {
  const MapStep step = shared_step;
  Result* const result = typed<Result>(places[step.result]);
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    const std::byte* from[] = {places[step.operands[Index]]...};
    for (int64_t done = 0; done < count; done += kMapGroup) {
      apply_to_group<kPace, Function>(result + done, count - done, typed<Operands>(from[Index])...);
      ((from[Index] += step.advances[Index] * sizeof(Operands)), ...);
    }
  }(std::index_sequence_for<Operands...>{});
  // A value that is the same throughout the chunk is asked for once, and must fill its group.
  if (kPace == Pace::one_by_one && count == 1) std::fill_n(result + 1, kMapGroup - 1, Result{result[0]});
}

template <class Result, class... Operands, class Function>
MapRoutine on_vectors(Function) {
  return apply<Pace::vectors, Function, Result, Operands...>;
}

template <class Result, class... Operands, class Function>
MapRoutine on_elements(Function) {
  return apply<Pace::elements, Function, Result, Operands...>;
}

template <class Result, class... Operands, class Function>
MapRoutine one_by_one(Function) {
  return apply<Pace::one_by_one, Function, Result, Operands...>;
}

template <class T>
void fill_constant(const MapStep& step, std::byte* const* places, int64_t) {
  const T value = std::is_floating_point_v<T> ? T(std::bit_cast<double>(step.constant)) : T(step.constant);
  std::fill_n(typed<T>(places[step.result]), kMapGroup, value);
}

template <class T>
void fill_zeros(const MapStep& step, std::byte* const* places, int64_t count) {
  std::fill_n(typed<T>(places[step.result]), round_up(count, kMapGroup), T{});
}

// Truncates. NaN gives zero, and whatever is out of range gives the nearest limit.
template <class To, class From>
To saturate(From x) {
  using Limits = std::numeric_limits<To>;
  constexpr From kLowest = From(Limits::min()), kBeyond = From(Limits::max() / 2 + 1) * 2;
  const To inside = To(((x > kLowest) & (x < kBeyond)) ? x : From{});
  const To limit = x > 0 ? Limits::max() : Limits::min();
  return ((x <= kLowest) | (x >= kBeyond)) ? limit : inside;
}

MapRoutine cast_routine(DType to, DType from) {
  if (to == DType::boolean) {
    return with_wrapping(from, []<class From>(From) { return on_elements<Bool, From>([](From x) { return x != 0; }); });
  }
  if (from == DType::boolean) {
    return with_wrapping(to, []<class To>(To) { return on_elements<To, Bool>([](Bool x) { return int{x != 0}; }); });
  }
  return with_number(from, [to]<class From>(From) {
    const auto to_type = []<class To>(To) {
      if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
        return on_elements<To, From>([](From x) { return saturate<To>(x); });
      } else {
        return on_elements<To, From>([](From x) { return To(x); });
      }
    };
    if constexpr (std::is_floating_point_v<From>) {
      return with_number(to, to_type);
    } else {
      return with_wrapping(to, to_type);
    }
  });
}

template <class T>
T divide_integers(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return T(0 - a);
  return b == 0 ? 0 : a / b;
}

template <class T>
T integer_remainder(T a, T b) {
  return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? 0 : a % b;
}

// A negative exponent truncates, as division does.
template <class T>
T integer_power(T base, T exponent) {
  if constexpr (std::is_signed_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
  }
  uint64_t product = 1, square = base;
  for (uint64_t bits = exponent; bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) product *= square;
  }
  return T(product);
}

// The sine or cosine, within 1 ulp. It works in float64, where few terms take the half turns away exactly enough.
template <bool kCosine>
HOLDALL_INLINE Vec<float> wave(Vec<float> x) {
  typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
  constexpr double kShift = kCosine ? 0.5 : 0, kWhole = 0x1.8p52;
  constexpr double kPiHigh = 0x1.921fb544p1, kPiLow = 0x1.0b4611a626331p-33;
  constexpr float kFar = 0x1p20f;
  const Wide angle = __builtin_convertvector(x, Wide);
  const Wide whole = angle * std::numbers::inv_pi + kShift + kWhole - kWhole, half_turns = whole - kShift;
  const Wide rest = angle - half_turns * kPiHigh - half_turns * kPiLow, square = rest * rest;
  Wide series = square * (1. / 6227020800) - 1. / 39916800;
  for (const double term : {1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.}) series = series * square + term;
  const Words odd = (Words) __builtin_convertvector(whole, decltype(x < x)) << 31;
  Vec<float> result = (Vec<float>)((Words) __builtin_convertvector(series * rest, Vec<float>) ^ odd);
  if (max_lanes<float>(magnitude(x) > kFar ? splat(1.0f) : Vec<float>{}) == 0) return result;
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    if (std::abs(x[lane]) > kFar) result[lane] = kCosine ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return result;
}

// The switches below are tables, and read best with one instruction on each line.
// clang-format off
template <class T>
MapRoutine float_routine(MapOp op) {
  using V = Vec<T>;
  switch (op) {
    case MapOp::abs: return on_vectors<T, T>([](V x) { return magnitude(x); });
    case MapOp::sign: return on_vectors<T, T>([](V x) { return x > 0 ? splat<T>(1) : x < 0 ? splat<T>(-1) : x + 0; });
    case MapOp::floor: return on_vectors<T, T>([](V x) { return round_down(x); });
    case MapOp::ceil: return on_vectors<T, T>([](V x) { return -round_down(-x); });
    case MapOp::round: return on_vectors<T, T>([](V x) { return round_to_even(x); });
    case MapOp::isnan: return on_elements<Bool, T>([](T x) { return x != x; });
    case MapOp::isinf: return on_elements<Bool, T>([](T x) { return std::abs(x) == T(INFINITY); });
    case MapOp::sqrt: return on_elements<T, T>([](T x) { return std::sqrt(x); });
    case MapOp::arctan: return one_by_one<T, T>([](T x) { return std::atan(x); });
    case MapOp::divide: return on_vectors<T, T, T>([](V a, V b) { return a / b; });
    case MapOp::fmod: return one_by_one<T, T, T>([](T a, T b) { return std::fmod(a, b); });
    case MapOp::power: return one_by_one<T, T, T>([](T a, T b) { return std::pow(a, b); });
    default: return nullptr;
  }
}

MapRoutine float32_function(MapOp op) {
  using V = Vec<float>;
  switch (op) {
    case MapOp::exp: return on_vectors<float, float>([](V x) { return exp(x); });
    case MapOp::log: return on_vectors<float, float>([](V x) { return log(x); });
    case MapOp::sin: return on_vectors<float, float>([](V x) { return wave<false>(x); });
    case MapOp::cos: return on_vectors<float, float>([](V x) { return wave<true>(x); });
    case MapOp::tanh: return on_vectors<float, float>([](V x) { return tanh(x); });
    case MapOp::sigmoid: return on_vectors<float, float>([](V x) { return sigmoid(x); });
    case MapOp::erf: return on_vectors<float, float>([](V x) { return erf(x); });
    default: return float_routine<float>(op);
  }
}

MapRoutine float64_function(MapOp op) {
  switch (op) {
    case MapOp::exp: return one_by_one<double, double>([](double x) { return std::exp(x); });
    case MapOp::log: return one_by_one<double, double>([](double x) { return std::log(x); });
    case MapOp::sin: return one_by_one<double, double>([](double x) { return std::sin(x); });
    case MapOp::cos: return one_by_one<double, double>([](double x) { return std::cos(x); });
    case MapOp::tanh: return one_by_one<double, double>([](double x) { return std::tanh(x); });
    case MapOp::sigmoid: return one_by_one<double, double>([](double x) { return 1 / (1 + std::exp(-x)); });
    case MapOp::erf: return one_by_one<double, double>([](double x) { return std::erf(x); });
    default: return float_routine<double>(op);
  }
}

template <class T>
MapRoutine integer_routine(MapOp op) {
  using V = Vec<T>;
  switch (op) {
    case MapOp::abs: return on_vectors<T, T>([](V x) { return x < V{} ? -x : x; });
    case MapOp::sign: return on_vectors<T, T>([](V x) { return (V)((x < V{}) - (x > V{})); });
    case MapOp::floor:
    case MapOp::ceil:
    case MapOp::round: return on_vectors<T, T>([](V x) { return x; });
    case MapOp::bitwise_and: return on_vectors<T, T, T>([](V a, V b) { return a & b; });
    case MapOp::divide: return one_by_one<T, T, T>([](T a, T b) { return divide_integers(a, b); });
    case MapOp::fmod: return one_by_one<T, T, T>([](T a, T b) { return integer_remainder(a, b); });
    case MapOp::power: return one_by_one<T, T, T>([](T a, T b) { return integer_power(a, b); });
    default: return nullptr;
  }
}

template <class T>
MapRoutine number_routine(MapOp op) {
  using V = Vec<T>;
  switch (op) {
    case MapOp::relu: return on_vectors<T, T>([](V x) { return x < V{} ? V{} : x; });
    case MapOp::maximum: return on_vectors<T, T, T>([](V a, V b) { return maximum(a, b); });
    case MapOp::minimum: return on_vectors<T, T, T>([](V a, V b) { return minimum(a, b); });
    case MapOp::less: return on_elements<Bool, T, T>([](T a, T b) { return a < b; });
    case MapOp::less_equal: return on_elements<Bool, T, T>([](T a, T b) { return a <= b; });
    default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    return integer_routine<T>(op);
  } else {
    return std::is_same_v<T, float> ? float32_function(op) : float64_function(op);
  }
}

template <class T>
MapRoutine wrapping_routine(MapOp op) {
  using V = Vec<T>;
  switch (op) {
    case MapOp::negative: return on_vectors<T, T>([](V x) { return -x; });
    case MapOp::add: return on_vectors<T, T, T>([](V a, V b) { return a + b; });
    case MapOp::subtract: return on_vectors<T, T, T>([](V a, V b) { return a - b; });
    case MapOp::multiply: return on_vectors<T, T, T>([](V a, V b) { return a * b; });
    case MapOp::equal: return on_elements<Bool, T, T>([](T a, T b) { return a == b; });
    default: return nullptr;
  }
}

MapRoutine bool_routine(MapOp op) {
  using V = Vec<Bool>;
  switch (op) {
    case MapOp::logical_not: return on_vectors<Bool, Bool>([](V x) { return (V)(x == 0) & 1; });
    case MapOp::minimum:
    case MapOp::logical_and: return on_vectors<Bool, Bool, Bool>([](V a, V b) { return (V)((a != 0) & (b != 0)) & 1; });
    case MapOp::maximum:
    case MapOp::logical_or: return on_vectors<Bool, Bool, Bool>([](V a, V b) { return (V)((a | b) != 0) & 1; });
    case MapOp::equal: return on_vectors<Bool, Bool, Bool>([](V a, V b) { return (V)((a == 0) ^ (b != 0)) & 1; });
    case MapOp::less: return on_vectors<Bool, Bool, Bool>([](V a, V b) { return (V)((a == 0) & (b != 0)) & 1; });
    case MapOp::less_equal: return on_vectors<Bool, Bool, Bool>([](V a, V b) { return (V)((a == 0) | (b != 0)) & 1; });
    default: return nullptr;
  }
}
// clang-format on

MapRoutine defined_routine(MapOp op, DType result, DType operand) {
  if (op == MapOp::constant) return with_wrapping(result, []<class T>(T) -> MapRoutine { return fill_constant<T>; });
  if (op == MapOp::cast) return cast_routine(result, operand);
  if (op == MapOp::bitcast && item_bytes(result) == item_bytes(operand)) {
    return with_bits(item_bytes(result), []<class T>(T) { return on_vectors<T, T>([](Vec<T> x) { return x; }); });
  }
  if (op == MapOp::uniform) {
    return with_float(result, []<class T>(T) {
      return on_elements<T, uint64_t, uint64_t>(
          [](uint64_t counter, uint64_t key) { return uniform<T>(counter, key); });
    });
  }
  if (result == DType::f32 && operand == DType::i32) {
    using V = Vec<float>;  // Which here only carries bits.
    if (op == MapOp::from_float16) return on_vectors<float, float>([](V x) { return from_float16((Words)x); });
    if (op == MapOp::from_bfloat16) return on_vectors<float, float>([](V x) { return from_bfloat16((Words)x); });
  }
  if (op == MapOp::where) {
    return with_bits(item_bytes(result), []<class T>(T) {
      return on_elements<T, Bool, T, T>([](Bool condition, T a, T b) { return condition ? a : b; });
    });
  }
  if (operand == DType::boolean) return bool_routine(op);
  const MapRoutine wrapping = with_wrapping(operand, [op]<class T>(T) { return wrapping_routine<T>(op); });
  return wrapping ? wrapping : with_number(operand, [op]<class T>(T) { return number_routine<T>(op); });
}

template <class Body>
MapRoutine with_pairable(MapOp op, Body body) {
  return op == MapOp::add ? body(std::plus{}) : op == MapOp::subtract ? body(std::minus{}) : body(std::multiplies{});
}

}  // namespace

MapRoutine pair_routine(MapOp outer, MapOp inner, int position) {
  using V = Vec<float>;
  return with_pairable(outer, [=]<class Outer>(Outer) {
    return with_pairable(inner, [=]<class Inner>(Inner) {
      return position == 0
                 ? on_vectors<float, float, float, float>([](V a, V b, V c) { return Outer{}(Inner{}(a, b), c); })
                 : on_vectors<float, float, float, float>([](V a, V b, V c) { return Outer{}(c, Inner{}(a, b)); });
    });
  });
}

MapRoutine select_less_routine() {
  using V = Vec<float>;
  return on_vectors<float, float, float, float, float>([](V a, V b, V c, V d) { return a < b ? c : d; });
}

MapRoutine find_map_routine(MapOp op, DType result, DType operand) {
  if (const MapRoutine routine = defined_routine(op, result, operand)) return routine;
  return with_bits(item_bytes(result), []<class T>(T) -> MapRoutine { return fill_zeros<T>; });
}

}  // namespace holdall::HOLDALL_ISA
