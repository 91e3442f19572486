// What the gated delta rule and its gradient share: a head's operands, and a panel of its state in scratch.
#pragma once

#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"
#include "kernels/vector_math.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA::delta {

// The columns of a state change independently, so a panel of them stays in the first cache through many positions.
constexpr int kPanelVectors = kVectorBytes == 64 ? 2 : 4;
constexpr int64_t kPanelColumns = kPanelVectors * kLanes<float>;
// All the panels take a stretch of positions in turn, so that a long text comes from memory once for all of them.
constexpr int64_t kStretch = 64;

// One row of a panel.
struct Strip {
  Vec<float> parts[kPanelVectors];

  template <class Make>
  HOLDALL_INLINE static Strip of(const Make& make) {
    Strip strip;
    HOLDALL_UNROLL
    for (int part = 0; part < kPanelVectors; ++part) strip.parts[part] = make(part);
    return strip;
  }

  // Zeros follow the first `count` numbers.
  HOLDALL_INLINE static Strip at(const float* from, int64_t count, int64_t stride = 1) {
    return of([&](int part) {
      const int64_t done = part * kLanes<float>;
      return done < count ? load_strided(from + done * stride, stride, count - done) : Vec<float>{};
    });
  }

  HOLDALL_INLINE void put(float* to, int64_t count) const {
    HOLDALL_UNROLL
    for (int part = 0; part < kPanelVectors; ++part) {
      const int64_t done = part * kLanes<float>;
      if (done < count) store_up_to(to + done, parts[part], count - done);
    }
  }

  HOLDALL_INLINE Strip operator*(float factor) const {
    return of([&](int part) { return parts[part] * factor; });
  }

  // This plus `factor` times another.
  HOLDALL_INLINE Strip plus(float factor, const Strip& other) const {
    return of([&](int part) { return fma(splat(factor), other.parts[part], parts[part]); });
  }

  HOLDALL_INLINE float dot(const Strip& other) const {
    Vec<float> sum{};
    HOLDALL_UNROLL
    for (int part = 0; part < kPanelVectors; ++part) sum = fma(parts[part], other.parts[part], sum);
    return sum_lanes<float>(sum);
  }
};

inline float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
  for (int64_t at = 0; at < count; at += kPanelColumns)
    sum += Strip::at(a + at, count - at).dot(Strip::at(b + at, count - at));
  return sum;
}

class Panel {
 public:
  Panel(Strip* rows, int64_t height) : rows_(rows), height_(height) {}

  // Takes `count` columns of a matrix, from `first` on.
  void fill(Matrix<float> matrix, int64_t first, int64_t count) const {
    for (int64_t row = 0; row < height_; ++row) {
      rows_[row] = Strip::at(matrix.from(row, first).data, count, matrix.column_stride);
    }
  }

  const Strip& operator[](int64_t row) const { return rows_[row]; }

  // The sum of the rows, each times its entry of `x`. Two sums run side by side, so that neither waits.
  HOLDALL_INLINE Strip weighted(const float* x) const {
    Strip even{}, odd{};
    int64_t row = 0;
    for (; row + 1 < height_; row += 2) {
      even = even.plus(read(x + row), rows_[row]);
      odd = odd.plus(read(x + row + 1), rows_[row + 1]);
    }
    return (row < height_ ? even.plus(read(x + row), rows_[row]) : even).plus(1, odd);
  }

  template <class Change>
  HOLDALL_INLINE void change(const Change& changed) const {
    Strip* const rows = rows_;
    for (int64_t row = 0, height = height_; row < height; ++row) {
      const Strip strip = changed(row, rows[row]);
      HOLDALL_UNROLL
      for (int part = 0; part < kPanelVectors; ++part) rows[row].parts[part] = strip.parts[part];
    }
  }

 private:
  Strip* const rows_;
  const int64_t height_;
};

// Calls body(panel, first column, columns) for each panel of a matrix.
void for_panels(Strip* strips, int64_t height, int64_t width, const auto& body) {
  for (int64_t first = 0; first < width; first += kPanelColumns, strips += height) {
    body(Panel(strips, height), first, std::min(kPanelColumns, width - first));
  }
}

// One head of an operand [B, T, H, ...].
struct Track {
  float* data;
  int64_t step;

  HOLDALL_INLINE float* operator[](int64_t position) const { return data + position * step; }

  // Heads lie side by side, so the hardware does not foresee the next position's numbers.
  HOLDALL_INLINE void fetch(int64_t position, int64_t first, int64_t count) const {
    const auto start = reinterpret_cast<uintptr_t>(data) + (position * step + first) * sizeof(float);
    for (size_t at = 0; at < count * sizeof(float); at += kAlignment)
      __builtin_prefetch(reinterpret_cast<const void*>(start + at));
  }
};

// A head of the values: one of those that share a head of the queries and keys, in one text.
struct Head {
  int64_t text, shared, sharer;

  Track of_keys(const Operand& x) const {
    return {typed<float>(x.data) + text * x.strides[0] + shared * x.strides[2], x.strides[1]};
  }
  Track of_values(const Operand& x) const { return {of_keys(x).data + sharer * x.strides[3], x.strides[1]}; }

  float* place_in(const Operand& states) const {
    return typed<float>(states.data) + text * states.strides[0] + shared * states.strides[1] +
           sharer * states.strides[2];
  }
  Matrix<float> state(const Operand& states) const { return {place_in(states), states.strides[3], states.strides[4]}; }

  // The panel goes to a dense row of the state.
  void put(const Operand& states, const Panel& panel, int64_t first, int64_t count) const {
    for (int64_t row = 0; row < states.shape[3]; ++row)
      panel[row].put(place_in(states) + row * states.strides[3] + first, count);
  }
};

HOLDALL_INLINE float decay_from(const float* logarithm) { return exp(splat(read(logarithm)))[0]; }

}  // namespace holdall::HOLDALL_ISA::delta
