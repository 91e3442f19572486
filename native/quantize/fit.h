// The search for the evenly spaced values that stand best for a group of weights.
//
// Each lane of a vector works on a group of its own, so no sum crosses lanes. That, and plain IEEE arithmetic, give
// every machine the same result.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace holdall::fit {

constexpr int kLanes = 4;
typedef float Lanes __attribute__((vector_size(kLanes * sizeof(float))));

// Each of these gives its second argument for a NaN.
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }

inline Lanes all(float value) { return Lanes{} + value; }
inline Lanes magnitude(Lanes a) { return larger(a, -a); }
inline Lanes ratio_or_zero(Lanes a, Lanes b) { return b != 0 ? a / b : Lanes{}; }

// The nearest whole number in a range, whatever the value.
inline Lanes nearest(Lanes value, int lowest, int highest) {
  constexpr float kNoFraction = 3 << 22;
  return smaller(larger(value, all(lowest)), all(highest)) + kNoFraction - kNoFraction;
}

// The values `scale * code + offset`.
struct Grid {
  Lanes scale{}, offset{};
};

// The grid with the least error so far.
struct Best {
  Grid grid;
  Lanes error = all(__builtin_inff());

  void offer(Grid other, Lanes its_error) {
    const auto wins = its_error < error;
    grid = {wins ? other.scale : grid.scale, wins ? other.offset : grid.offset};
    error = wins ? its_error : error;
  }
};

// Groups of `Size` weights, whose codes run from `Lowest` to `Highest`.
template <int Size, int Lowest, int Highest>
class Groups {
 public:
  // Takes kLanes groups that lie one after another.
  void load(const float* numbers) {
    Lanes squares{};
    for (int i = 0; i < Size; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) x_[i][lane] = numbers[lane * Size + i];
      squares += x_[i] * x_[i];
    }
    least_ = most_ = x_[0];
    sum_ = sum_x_ = Lanes{};
    // A plain squared error clips a group's largest weights to serve the rest, so theirs counts somewhat more.
    const Lanes emphasis = ratio_or_zero(all(0.25f * Size), squares);
    for (int i = 0; i < Size; ++i) {
      least_ = smaller(x_[i], least_), most_ = larger(x_[i], most_);
      importance_[i] = 1 + emphasis * x_[i] * x_[i];
      sum_ += importance_[i], sum_x_ += importance_[i] * x_[i];
    }
  }

  // A grid through zero. It tries the largest weight at places around either end of the codes.
  Grid centred() const {
    const Lanes inverse = ratio_or_zero(all(1), -least_ > most_ ? least_ : most_);
    Best best;
    const auto attempt = [&](float place) {
      const Sums sums = sums_for(inverse * place, Lanes{});
      const Lanes scale = ratio_or_zero(sums.code_x, sums.code_code);
      best.offer({scale, Lanes{}}, -scale * sums.code_x);
    };
    constexpr float kStep = Lowest < -16 ? 0.6f : Lowest / -40.f;  // Finer grids gain more by luck than by clipping.
    for (int step = Lowest < -16 ? -1 : -4; step < (Lowest < -16 ? 11 : 8); ++step) attempt(Lowest + kStep * step);
    for (int step = -1; step < 3 && Highest < -Lowest; ++step) attempt(Highest - 0.3f * step);
    return best.grid;
  }

  // A grid with an offset, which is at most `highest_offset`. It tries the two extreme weights at places around the
  // two ends of the codes.
  Grid shifted(float highest_offset) const {
    const Lanes least = smaller(least_, all(highest_offset)), inverse = ratio_or_zero(all(1), most_ - least);
    Best best;
    const auto attempt = [&](Lanes slope, Lanes intercept) {
      const Sums sums = sums_for(slope, intercept);
      Grid grid;
      const Lanes spread = sum_ * sums.code_code - sums.code * sums.code;
      grid.scale = ratio_or_zero(sum_ * sums.code_x - sums.code * sum_x_, spread);
      grid.offset = (sum_x_ - grid.scale * sums.code) / sum_;
      const auto is_allowed = grid.offset <= highest_offset;
      grid = {is_allowed ? grid.scale : ratio_or_zero(sums.code_x, sums.code_code), is_allowed ? grid.offset : Lanes{}};
      best.offer(grid, -grid.scale * sums.code_x - grid.offset * sum_x_);
    };
    for (const float first : {0.f, -0.4f, 0.4f}) {
      for (const float last : {Highest + 0.f, Highest + 0.4f, Highest - 0.4f}) {
        attempt(inverse * (last - first), first - least * inverse * (last - first));
      }
    }
    const Lanes slope = ratio_or_zero(all(1), best.grid.scale);
    attempt(slope, -best.grid.offset * slope);
    return best.grid;
  }

  Lanes error(Grid grid) const {
    const Lanes slope = ratio_or_zero(all(1), grid.scale);
    Lanes total{};
    for (int i = 0; i < Size; ++i) {
      const Lanes above = x_[i] - grid.offset, miss = above - grid.scale * nearest(above * slope, Lowest, Highest);
      total += importance_[i] * miss * miss;
    }
    return total;
  }

  // Writes the codes plus `bias`, in the order that `load` read. Each is rounded after its `noise` is added.
  void encode(Grid grid, const float* noise, int bias, uint8_t* codes) const {
    const Lanes slope = ratio_or_zero(all(1), grid.scale);
    for (int i = 0; i < Size; ++i) {
      Lanes code = (x_[i] - grid.offset) * slope;
      for (int lane = 0; lane < kLanes; ++lane) code[lane] += noise[lane * Size + i];
      code = nearest(code, Lowest, Highest);
      for (int lane = 0; lane < kLanes; ++lane) codes[lane * Size + i] = static_cast<int>(code[lane]) + bias;
    }
  }

 private:
  struct Sums {
    Lanes code{}, code_code{}, code_x{};
  };

  // What least squares needs to fit a grid to the codes nearest to `slope * x + intercept`.
  Sums sums_for(Lanes slope, Lanes intercept) const {
    Sums sums;
    for (int i = 0; i < Size; ++i) {
      const Lanes code = nearest(x_[i] * slope + intercept, Lowest, Highest), weighted = importance_[i] * code;
      sums.code += weighted, sums.code_code += weighted * code, sums.code_x += weighted * x_[i];
    }
    return sums;
  }

  Lanes x_[Size], importance_[Size], least_, most_, sum_, sum_x_;
};

}  // namespace holdall::fit
