#include "runtime/experts.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <initializer_list>

#include "runtime/isa.h"
#include "runtime/team.h"

namespace holdall {
namespace {

constexpr int64_t kMostRows = 64;  // So many are gathered at a time.
constexpr int64_t kMostBands = 2, kGroupTerms = 32;
// The disk is asked for so many experts, or bytes, at once. More might leave the page cache again before their turn.
constexpr int64_t kMostExperts = 32, kAheadBytes = 32 << 20;
constexpr int64_t kStripStep = 64, kLongestBlock = 256;
constexpr int64_t kStripTotals = 1 << 17;  // Of a gradient. They stay in the second-level cache.

struct Range {
  int64_t begin, count;

  int64_t end() const { return begin + count; }
};

int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

Operand array_at(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                 std::initializer_list<int64_t> strides) {
  Operand operand{static_cast<std::byte*>(const_cast<void*>(data)), dtype, static_cast<int>(shape.size()), {}, {}};
  std::ranges::copy(shape, operand.shape);
  std::ranges::copy(strides, operand.strides);
  return operand;
}

// The usual kernels, in the instruction set that is selected.
const Kernel& kernel_named(const char* name) { return kernel_at(kernel_index(name)); }

struct Products {
  const Kernel &plain = kernel_named("matmul"), &rounding = kernel_named("round_groups"),
               &quantized = kernel_named("quantized_matmul"), &decoding = kernel_named("decoding_matmul");
};

// The experts of all the rows, which are counted through both of their axes.
class Choices {
 public:
  explicit Choices(const Operand& chosen) : data_(chosen.data), count_(chosen.count()) {}

  int64_t count() const { return count_; }

  int64_t operator[](int64_t row) const {
    int64_t expert;
    std::memcpy(&expert, data_ + row * sizeof expert, sizeof expert);
    return expert;
  }

  // The first expert after this one that any row has, or else `end`.
  int64_t after(int64_t expert, int64_t end) const {
    for (int64_t row = 0; row < count_ && end > expert + 1; ++row) {
      if (const int64_t own = (*this)[row]; own > expert) end = std::min(end, own);
    }
    return end;
  }

  // Calls use(rows) with those of a range that have an expert, in order and at most kMostRows at a time.
  void in_groups(int64_t expert, Range range, const auto& use) const {
    int64_t rows[kMostRows];
    size_t count = 0;
    for (int64_t row = range.begin; row < range.end(); ++row) {
      if ((*this)[row] == expert) rows[count++] = row;
      if (count < kMostRows && (count == 0 || row + 1 < range.end())) continue;
      use(std::span<const int64_t>(rows, count));
      count = 0;
    }
  }

 private:
  const std::byte* data_;
  int64_t count_;
};

std::byte* element_of(const Operand& x, int64_t row, int64_t column) {
  const int64_t index = row / x.shape[1] * x.strides[0] + row % x.shape[1] * x.strides[1] + column * x.strides[2];
  return x.data + index * int64_t{sizeof(float)};
}

// Copies some columns of some rows to the same columns of a dense matrix, or back.
void gather(const Operand& x, std::span<const int64_t> rows, Range columns, float* dense, bool back = false) {
  for (const int64_t row : rows) {
    void *own = element_of(x, row, columns.begin), *copy = dense + columns.begin;
    std::memcpy(back ? own : copy, back ? copy : own, columns.count * sizeof(float));
    dense += x.shape[2];
  }
}

// A worker's scratch: the gathered rows of two operands, the first of them rounded, and then that of the products.
class Workspace {
 public:
  Workspace(const Operand& first, const Operand& second, int64_t rounded_row_bytes, std::byte* start = nullptr)
      : rows(std::min(kMostRows, first.shape[0] * first.shape[1])),
        start_(start),
        second_(round_up(rows * first.shape[2] * sizeof(float), kAlignment)),
        rounded_(second_ + round_up(rows * second.shape[2] * sizeof(float), kAlignment)),
        bytes_(rounded_ + round_up(rows * rounded_row_bytes, kAlignment)) {
    if (start != nullptr) alone_.set_scratch(start + bytes_, 0);
  }

  const int64_t rows;

  float* first() const { return reinterpret_cast<float*>(start_); }
  float* second() const { return reinterpret_cast<float*>(start_ + second_); }
  std::byte* rounded() const { return start_ + rounded_; }
  size_t bytes() const { return bytes_ + products_bytes_; }

  // Runs a call on this thread alone. A workspace without memory only notes the scratch that the call needs.
  void run(const Kernel& kernel, std::initializer_list<Operand> inputs, const Operand& output,
           std::initializer_list<int64_t> attrs, bool first = true) {
    const Call call{{inputs.begin(), inputs.size()}, {&output, 1}, {attrs.begin(), attrs.size()}, first};
    if (start_ != nullptr) return kernel.run(call, alone_);
    products_bytes_ = std::max(products_bytes_, scratch_per_worker(kernel, call));
  }

 private:
  std::byte* const start_;
  const int64_t second_, rounded_, bytes_;
  size_t products_bytes_ = 0;
  Team alone_{1};
};

class ExpertMatmul {
 public:
  explicit ExpertMatmul(const Call& call)
      : call_(call),
        x_(call.inputs[0]),
        stack_(call.inputs[1]),
        y_(call.outputs[0]),
        chosen_(call.inputs[2]),
        backwards_(call.attrs[0] != 0),
        bands_(std::ssize(call.attrs) / 4),
        height_((backwards_ ? x_ : y_).shape[2] / bands_),
        width_((backwards_ ? y_ : x_).shape[2]),
        columns_(backwards_ ? width_ : height_) {}

  size_t scratch_bytes() const {
    Workspace space = workspace(nullptr);
    for (int64_t band = 0; band < bands_; ++band) multiply(space, space.rows, band, nullptr, {0, columns_});
    return space.bytes();
  }

  DiskError run(Team& team, WindowCache::Stack* files) const {
    if (y_.count() == 0) return {};
    if (files && !is_laid_out_as(*files)) return {EINVAL};
    const int64_t end = stack_.shape[0];
    for (int64_t row = 0; call_.first && row < chosen_.count(); ++row) {
      if (chosen_[row] < 0 || chosen_[row] >= end) std::memset(element_of(y_, row, 0), 0, y_.shape[2] * sizeof(float));
    }
    const int64_t most = files ? std::min(ceil_div(kAheadBytes, stack_.shape[1]), kMostExperts) : kMostExperts;
    const int64_t at_once = files ? files->room_for(bands_) : most;
    for (int64_t next = chosen_.after(-1, end); next < end;) {
      int64_t experts[kMostExperts], parts[kMostExperts * kMostBands], count = 0;
      for (; next < end && count < most; next = chosen_.after(next, end)) experts[count++] = next;
      for (int64_t at = 0; files && at < count * bands_; ++at) {
        files->expect(parts[at] = experts[at / bands_] * bands_ + at % bands_);
      }
      for (int64_t done = 0; done < count; done += at_once) {
        const int64_t some = std::min(at_once, count - done);
        std::byte* matrices[kMostExperts * kMostBands];
        if (files) {
          const DiskError error = files->open({parts + done * bands_, size_t(some * bands_)}, matrices);
          if (error.code != 0) return error;
        }
        for (int64_t at = 0; !files && at < some * bands_; ++at) {
          matrices[at] = in_memory(experts[done + at / bands_], at % bands_);
        }
        run(team, {experts + done, size_t(some)}, matrices);
        if (team.stopped()) return {};
      }
    }
    return {};
  }

 private:
  struct Band {
    int64_t encoding, block_weights, block_bytes, rounded_bytes;
  };

  Band band_at(int64_t band) const {
    const int64_t* words = &call_.attrs[1 + 4 * band];
    return {words[0], words[1], words[2], words[3]};
  }

  int64_t row_bytes(int64_t band) const {
    const Band own = band_at(band);
    return stack_.rank == 3 ? stack_.strides[1] * own.block_bytes : width_ / own.block_weights * own.block_bytes;
  }

  std::byte* in_memory(int64_t expert, int64_t band) const {
    return stack_.data + expert * stack_.strides[0] * item_bytes(stack_.dtype) + band * height_ * row_bytes(0);
  }

  bool is_laid_out_as(const WindowCache::Stack& files) const {
    bool agrees = stack_.rank == 2 && stack_.shape[1] > 0 && files.size() == stack_.shape[0] * bands_;
    for (int64_t part = 0; agrees && part < files.size(); ++part) {
      agrees = files.extent(part).bytes == height_ * row_bytes(part % bands_);
    }
    return agrees;
  }

  Workspace workspace(std::byte* scratch) const {
    int64_t rounded_bytes = 0;
    for (int64_t band = 0; !backwards_ && band < bands_; ++band) {
      rounded_bytes = std::max(rounded_bytes, width_ / band_at(band).block_weights * band_at(band).rounded_bytes);
    }
    return Workspace(x_, y_, rounded_bytes, scratch);
  }

  // A task is a strip of one expert's columns, in each band.
  void run(Team& team, std::span<const int64_t> experts, std::byte* const* matrices) const {
    const int64_t wanted = ceil_div(4 * team.workers() - 3, std::ssize(experts));
    const int64_t width = round_up(ceil_div(columns_, wanted), backwards_ ? kLongestBlock : kStripStep);
    const int64_t strips = ceil_div(columns_, width);
    team.for_each(std::ssize(experts) * strips, [&](int64_t task, Worker worker) {
      const int64_t begin = task % strips * width;
      const Range strip{begin, std::min(width, columns_ - begin)};
      Workspace space = workspace(worker.scratch);
      chosen_.in_groups(experts[task / strips], {0, chosen_.count()}, [&](std::span<const int64_t> rows) {
        if (team.should_stop(worker)) return;
        gather(x_, rows, {0, x_.shape[2]}, space.first());
        for (int64_t band = 0; band < bands_; ++band) {
          const Range results{strip.begin + (backwards_ ? 0 : band * height_), strip.count};
          if (!call_.first && (!backwards_ || band == 0)) gather(y_, rows, results, space.second());
          multiply(space, std::ssize(rows), band, matrices[task / strips * bands_ + band], strip);
          gather(y_, rows, results, space.second(), true);
        }
      });
    });
  }

  // Forwards, each band has columns of its own. Backwards, it has terms of its own, which continue the sum.
  void multiply(Workspace& space, int64_t rows, int64_t band, const std::byte* matrix, Range strip) const {
    const auto [encoding, weights, bytes, rounded_bytes] = band_at(band);
    const int64_t pitch = row_bytes(band), terms = backwards_ ? height_ : width_;
    const int64_t x_pitch = x_.shape[2], y_pitch = y_.shape[2];
    const float* x = space.first() + (backwards_ ? band * height_ : 0);
    const float* y = space.second() + strip.begin + (backwards_ ? 0 : band * height_);
    const bool first = call_.first && (!backwards_ || band == 0);
    const Operand left = array_at(x, DType::f32, {rows, terms}, {x_pitch, 1});
    const Operand result = array_at(y, DType::f32, {rows, strip.count}, {y_pitch, 1});
    matrix += backwards_ ? strip.begin / weights * bytes : strip.begin * pitch;
    if (weights == 1) {
      Operand right = array_at(matrix, bytes == 4 ? DType::f32 : DType::u16, {terms, strip.count}, {1, 1});
      right.strides[backwards_ ? 0 : 1] = pitch / bytes;
      space.run(products_.plain, {left, right}, result, {kSumBlock, 0, encoding}, first);
    } else if (backwards_) {
      const int64_t blocks = strip.count / weights;
      space.run(products_.decoding, {left, array_at(matrix, DType::u8, {terms, blocks, bytes}, {pitch, bytes, 1})},
                array_at(y, DType::f32, {rows, blocks, weights}, {y_pitch, weights, 1}), {encoding, 0}, first);
    } else {
      const int64_t groups = terms / kGroupTerms, blocks = terms / weights;
      const auto rounded_in = [&](int64_t runs) {
        const int64_t row = blocks * rounded_bytes;
        return array_at(space.rounded(), DType::u8, {rows, runs, row / runs}, {row, row / runs, 1});
      };
      space.run(products_.rounding, {array_at(x, DType::f32, {rows, groups, kGroupTerms}, {x_pitch, kGroupTerms, 1})},
                rounded_in(groups), {encoding});
      const Operand right = array_at(matrix, DType::u8, {strip.count, blocks, bytes}, {pitch, bytes, 1});
      space.run(products_.quantized, {rounded_in(blocks), right}, result, {encoding, 0}, first);
    }
  }

  const Call& call_;
  const Operand &x_, &stack_, &y_;
  const Choices chosen_;
  const bool backwards_;
  const int64_t bands_, height_, width_;  // The last two are those of a band.
  const int64_t columns_;                 // Those of the result that one band bears on.
  const Products products_;
};

// Adds the outer products of the gathered rows, as one block of the sum, to a strip of an expert's rows.
void add_outer_products(const Call& call, const Kernel& matmul, Workspace& space, int64_t rows, Range strip,
                        const float* totals) {
  const int64_t height = call.inputs[0].shape[2], width = call.inputs[1].shape[2];
  const Operand left = array_at(space.first() + strip.begin, DType::f32, {strip.count, rows}, {1, height});
  const Operand right = array_at(space.second(), DType::f32, {rows, width}, {width, 1});
  const Operand result = array_at(totals, DType::f32, {strip.count, width}, {call.outputs[0].strides[1], 1});
  space.run(matmul, {left, right}, result, {kSumBlock, 0}, false);
}

size_t expert_matmul_grad_scratch(const Call& call) {
  Workspace space(call.inputs[0], call.inputs[1], 0);
  add_outer_products(call, kernel_named("matmul"), space, space.rows, {0, call.inputs[0].shape[2]}, nullptr);
  return space.bytes();
}

void expert_matmul_grad(const Call& call, Team& team) {
  const Operand &a = call.inputs[0], &b = call.inputs[1], &stack = call.outputs[0];
  if (stack.count() == 0) return;
  const Kernel& matmul = kernel_named("matmul");
  const Choices chosen(call.inputs[2]);
  const int64_t tokens = a.shape[0], choices = a.shape[1], height = stack.shape[1], width = stack.shape[2];
  const int64_t period = call.attrs[0], step = std::max(kStripTotals / width, kStripStep);
  const int64_t strips = ceil_div(height, step);
  team.for_each(stack.shape[0] * strips, [&](int64_t task, Worker worker) {
    const int64_t expert = task / strips, top = task % strips * step;
    const Range strip{top, std::min(step, height - top)};
    float* const totals = reinterpret_cast<float*>(stack.data) + expert * stack.strides[0] + top * stack.strides[1];
    for (int64_t row = 0; call.first && row < strip.count; ++row)
      std::fill_n(totals + row * stack.strides[1], width, 0);
    Workspace space(a, b, 0, worker.scratch);
    for (int64_t token = 0, count; token < tokens && !team.should_stop(worker); token += count) {
      count = std::min({kSumBlock, period - token % period, tokens - token});
      chosen.in_groups(expert, {token * choices, count * choices}, [&](std::span<const int64_t> rows) {
        gather(a, rows, strip, space.first());
        gather(b, rows, {0, width}, space.second());
        add_outer_products(call, matmul, space, std::ssize(rows), strip, totals);
      });
    }
  });
}

}  // namespace

DiskError expert_matmul_on_demand(const Call& call, Team& team, WindowCache::Stack& stack) {
  return ExpertMatmul(call).run(team, &stack);
}

const Kernel expert_matmul_kernel{[](const Call& call) { return ExpertMatmul(call).scratch_bytes(); },
                                  [](const Call& call, Team& team) { ExpertMatmul(call).run(team, nullptr); }};
const Kernel expert_matmul_grad_kernel{expert_matmul_grad_scratch, expert_matmul_grad};

}  // namespace holdall
