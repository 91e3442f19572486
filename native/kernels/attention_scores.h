// How attention and its gradient turn dot products into scores, and find the keys that they can leave out.
//
// The inputs of both kernels end with these, each only if its attribute is set:
//   firsts, ends  int64[B, H, C, S]: a query's span of keys, from the first to before the end. Any numbers will do.
//   seeds         int64[B, H, C, S]: key t is dropped where uniform(t, seed) < dropout.
//   mask          [B, H, C, S, T], which is added to the scores inside the spans. It is there if an input is left.
// attrs: scale (a double), zero_empty_rows, has_spans, outside (a double of at most -1e30, which is added in place of
//   the mask outside a span), dropout (a double).
#pragma once

#include "kernels/attention_head.h"
#include "kernels/random.h"

namespace holdall::HOLDALL_ISA {

template <class T>
struct Settings {
  T scale;
  bool zero_empty_rows;
  T outside;
  float dropout;
  T kept_factor;
  const Operand *firsts = nullptr, *ends = nullptr, *seeds = nullptr, *mask = nullptr;

  Settings(const Call& call, size_t input)
      : scale(static_cast<T>(call.real(0))),
        zero_empty_rows(call.attrs[1] != 0),
        outside(call.attrs[2] != 0 ? static_cast<T>(call.real(3)) : -kInfinity<T>),
        dropout(static_cast<float>(call.real(4))),
        kept_factor(static_cast<T>(call.real(4) < 1 ? 1 / (1 - call.real(4)) : 0)) {
    if (call.attrs[2] != 0) firsts = &call.inputs[input++], ends = &call.inputs[input++];
    if (call.real(4) != 0) seeds = &call.inputs[input++];
    if (input < call.inputs.size()) mask = &call.inputs[input];
  }
};

// One block of rows against one block of keys. Keys are counted from the block's start.
template <class T>
class Scoring {
 public:
  // `origin` is the number that spans and draws give the call's first key.
  Scoring(const Settings<T>& settings, int64_t head, const RowBlock& block, Range keys, int64_t origin)
      : settings_(settings), head_(head), block_(block), keys_(keys.count), start_(origin + keys.begin) {
    std::fill_n(firsts_, block.count, 0);
    std::fill_n(ends_, block.count, keys_);
    if (settings.firsts != nullptr) {
      const BlockRows<int64_t> firsts(*settings.firsts, head, block), ends(*settings.ends, head, block);
      const auto inside = [&](const int64_t* key) { return std::min(std::max(read(key), start_) - start_, keys_); };
      for (int64_t row = 0; row < block.count; ++row) {
        firsts_[row] = inside(firsts[row]), ends_[row] = inside(ends[row]);
      }
    }
    std::fill_n(biases_, block.count, nullptr);
    if (settings.mask != nullptr) {
      const BlockRows<T> mask(*settings.mask, head, block);
      step_ = mask.step;
      for (int64_t row = 0; row < block.count; ++row) biases_[row] = mask[row] + keys.begin * step_;
    }
  }

  // The keys that can matter to some rows, from a multiple of the lanes. A hidden key has weight exactly zero, but only
  // in a row that sees some other key: here, or elsewhere, as its entry in `maxima` shows.
  Range visible_keys(Range rows, const T* maxima) const {
    int64_t begin = keys_, end = 0;
    // The last row first: under a causal mask it sees the most, and the others then only confirm it.
    for (int64_t row = rows.end() - 1; row >= rows.begin && (begin > 0 || end < keys_); --row) {
      int64_t first = firsts_[row], stop = ends_[row];
      if (biases_[row] != nullptr) {
        if (row + 1 < rows.end() && sees_as_next(row) && maxima[row] > kOrdinary) continue;
        first = first_seen(row, first, stop);
      }
      if (first >= stop) {
        if (!(maxima[row] > kOrdinary) && weighs_hidden_keys(row)) return {0, keys_};
        continue;
      }
      if (biases_[row] != nullptr) {
        const int64_t known = std::max(end, std::min(stop, first + kLanes<T>));
        if (known >= stop || !sees(row, known, stop, kHidden)) stop = known;
        while (stop - kLanes<T> > known && !sees(row, stop - kLanes<T>, stop, kHidden)) stop -= kLanes<T>;
      }
      begin = std::min(begin, first), end = std::max(end, stop);
      if (settings_.firsts == nullptr && is_one_row_of_mask()) break;
    }
    begin -= begin % kLanes<T>;
    return end == 0 ? Range{0, 0} : Range{begin, end - begin};
  }

  // Calls visit(key, scores) for each vector of `visible` keys. Lanes past the last key score minus infinity.
  template <class Visit>
  HOLDALL_INLINE void for_each_vector(int64_t row, const T* products, Range visible, Visit visit) const {
    const int64_t first = firsts_[row], end = ends_[row], step = step_, keys = keys_;
    const int64_t whole = std::min(visible.end(), end / kLanes<T> * kLanes<T>);
    const T* biases = biases_[row];
    const T scale = settings_.scale, outside = settings_.outside;
    const auto at_edge = [&](int64_t key) __attribute__((always_inline)) {
      const Vec<T> plain = load(products + key) * scale, numbers = lane_numbers() + static_cast<T>(key);
      Vec<T> scores = biases == nullptr ? plain : plain + load_strided(biases + key * step, step, keys - key);
      const Vec<T> hidden = outside == -kInfinity<T> ? splat(outside) : plain + outside;
      scores = (numbers >= static_cast<T>(first)) & (numbers < static_cast<T>(end)) ? scores : hidden;
      return numbers < static_cast<T>(keys) ? scores : splat(-kInfinity<T>);
    };
    int64_t key = visible.begin;
    for (; key < std::min(first, visible.end()); key += kLanes<T>) visit(key, at_edge(key));
    if (biases == nullptr) {
      for (; key < whole; key += kLanes<T>) visit(key, load(products + key) * scale);
    } else if (step == 1) {
      for (; key < whole; key += kLanes<T>) visit(key, load(products + key) * scale + load(biases + key));
    }
    const int64_t stop = std::min(visible.end(), outside == -kInfinity<T> ? end : keys);
    for (; key < stop; key += kLanes<T>) visit(key, at_edge(key));
    for (; key < visible.end(); key += kLanes<T>) visit(key, splat(-kInfinity<T>));
  }

  // Writes what dropout multiplies a row's weights by.
  void draw(int64_t row, Range keys, T* __restrict factors) const {
    const uint64_t seed = read(BlockRows<uint64_t>(*settings_.seeds, head_, block_)[row]), start = start_;
    const float dropout = settings_.dropout;
    const T kept = settings_.kept_factor;
    for (int64_t key = keys.begin, end = keys.end(); key < end; ++key) {
      factors[key] = uniform<float>(start + key, seed) >= dropout ? kept : 0;
    }
  }

 private:
  static constexpr T kHidden = static_cast<T>(-1e30);
  static constexpr T kOrdinary = static_cast<T>(-1e29);

  static HOLDALL_INLINE Vec<T> lane_numbers() {
    static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
  }

  // At most a vector before the first key that the mask lets a row see, or `end`.
  HOLDALL_INLINE int64_t first_seen(int64_t row, int64_t key, int64_t end) const {
    const auto sees_here = [&] { return sees(row, key, std::min(end, key + kLanes<T>), kHidden); };
    if (sees_here()) return key;
    if (!sees(row, key, end, kHidden)) return end;
    while (!sees_here()) key += kLanes<T>;
    return key;
  }

  bool is_one_row_of_mask() const {
    const Operand* mask = settings_.mask;
    return mask != nullptr && (mask->shape[2] == 1 || mask->strides[2] == 0) && mask->strides[3] == 0;
  }

  bool sees_as_next(int64_t row) const {
    return biases_[row] == biases_[row + 1] && firsts_[row] == firsts_[row + 1] && ends_[row] == ends_[row + 1];
  }

  // Whether a row that sees nothing needs the keys all the same: they are hidden by a finite number, or must give NaN.
  bool weighs_hidden_keys(int64_t row) const {
    if (settings_.outside != -kInfinity<T> || !settings_.zero_empty_rows) return true;
    return biases_[row] != nullptr && sees(row, firsts_[row], ends_[row], -kInfinity<T>);
  }

  // Whether the mask is above `floor` for any of some keys. A NaN counts as above.
  HOLDALL_INLINE bool sees(int64_t row, int64_t key, int64_t end, T floor) const {
    const T* biases = biases_[row];
    Vec<T> seen{};
    for (; step_ == 1 && key + kLanes<T> <= end; key += kLanes<T>)
      seen = load(biases + key) <= floor ? seen : splat(T{1});
    if (max_lanes<T>(seen) > 0) return true;
    for (; key < end; ++key) {
      if (!(read(biases + key * step_) <= floor)) return true;
    }
    return false;
  }

  const Settings<T>& settings_;
  const int64_t head_;
  const RowBlock& block_;
  const int64_t keys_, start_;
  int64_t step_ = 0;
  int64_t firsts_[kRowBlock], ends_[kRowBlock];
  const T* biases_[kRowBlock];
};

}  // namespace holdall::HOLDALL_ISA
