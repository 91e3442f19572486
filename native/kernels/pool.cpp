// Two-dimensional pooling and its gradient. The lanes of a vector hold neighbouring channels, or neighbouring windows.
#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// A task of the gradient owns this many rows of an image. Windows on its border are worked out by both neighbours.
constexpr int64_t kBandRows = 32;

// Each tap waits for the one before, so this many vectors are pooled side by side.
constexpr int kVectorsTogether = 4;

// The positions begin, begin + step, ... below end.
struct Taps {
  int64_t begin, end, step;

  bool empty() const { return begin >= end; }

  Taps within(int64_t low, int64_t high) const {
    return {begin < low ? begin + round_up(low - begin, step) : begin, std::min(end, high), step};
  }
};

// The geometry of the windows along one axis.
struct Slide {
  int64_t size, kernel, stride, pad, dilation;

  Slide(const Call& call, int axis)
      : size(call.inputs[0].shape[2 + axis]),
        kernel(call.attrs[1 + axis]),
        stride(call.attrs[3 + axis]),
        pad(call.attrs[5 + axis]),
        dilation(call.attrs[7 + axis]) {}

  Taps taps(int64_t window) const {
    const int64_t begin = window * stride - pad;
    return Taps{begin, begin + (kernel - 1) * dilation + 1, dilation}.within(0, size);
  }

  // Of so many windows that are one position apart, those with all their taps inside.
  Taps whole(int64_t windows) const { return Taps{0, windows, 1}.within(pad, size + pad - (kernel - 1) * dilation); }
};

template <class Body>
HOLDALL_INLINE void for_taps(const Taps& rows, const Taps& columns, const Body& body) {
  for (int64_t row = rows.begin; row < rows.end; row += rows.step) {
    for (int64_t column = columns.begin; column < columns.end; column += columns.step) body(row, column);
  }
}

// Up to one vector of neighbouring channels of one image. If `Whole`, they are adjacent and fill it.
template <class T, bool Whole>
struct Channels {
  T* data;
  int64_t lanes, lane_stride, row_stride, column_stride;

  HOLDALL_INLINE Vec<T> get(int64_t row, int64_t column) const {
    const T* from = data + row * row_stride + column * column_stride;
    if (Whole) return load(from);
    if (lane_stride == 1) return load_some(from, lanes);
    Vec<T> vector{};
    for (int lane = 0; lane < lanes; ++lane) vector[lane] = read(from + lane * lane_stride);
    return vector;
  }

  HOLDALL_INLINE void put(int64_t row, int64_t column, Vec<T> vector) const {
    T* to = data + row * row_stride + column * column_stride;
    if (Whole) return store(to, vector);
    if (lane_stride == 1) return store_some(to, vector, lanes);
    for (int lane = 0; lane < lanes; ++lane) to[lane * lane_stride] = vector[lane];
  }
};

// One image of an [N, C, H, W] operand.
template <class T>
struct Image {
  T* data;
  int64_t channels, channel_stride, row_stride, column_stride;

  Image(const Operand& array, int64_t image)
      : data(typed<T>(array.data) + image * array.strides[0]),
        channels(array.shape[1]),
        channel_stride(array.strides[1]),
        row_stride(array.strides[2]),
        column_stride(array.strides[3]) {}

  template <bool Whole>
  Channels<T, Whole> from(int64_t channel) const {
    return {data + channel * channel_stride, std::min<int64_t>(kLanes<T>, channels - channel), channel_stride,
            row_stride, column_stride};
  }
};

// Calls body with the Channels of each image, a vector at a time.
template <class Body, class T, class... Others>
HOLDALL_INLINE void for_channels(const Body& body, const Image<T>& image, const Others&... others) {
  int64_t channel = 0;
  if (((image.channel_stride == 1) && ... && (others.channel_stride == 1))) {
    for (; channel + kLanes<T> <= image.channels; channel += kLanes<T>) {
      body(image.template from<true>(channel), others.template from<true>(channel)...);
    }
  }
  for (; channel < image.channels; channel += kLanes<T>) {
    body(image.template from<false>(channel), others.template from<false>(channel)...);
  }
}

// Pools `count` adjacent results, whose values at each tap are adjacent too. They must fill the vectors.
template <class Combine, int Vectors, class T>
HOLDALL_INLINE void pool_vectors(const Image<T>& x, const T* from, const Taps& rows, const Taps& columns, T* to,
                                 int64_t count) {
  constexpr int64_t width = Vectors * kLanes<T>;
  for (int64_t done = 0; done < count; done += width) {
    const int64_t first = std::min(done, count - width);  // The last overlap those before, and leave no ragged edge.
    Vec<T> results[Vectors];
    HOLDALL_UNROLL
    for (Vec<T>& result : results) result = splat(Combine::template identity<T>);
    for_taps(rows, columns, [&](int64_t row, int64_t column) {
      const T* values = from + first + row * x.row_stride + column * x.column_stride;
      HOLDALL_UNROLL
      for (int part = 0; part < Vectors; ++part)
        results[part] = Combine{}(results[part], load(values + part * kLanes<T>));
    });
    HOLDALL_UNROLL
    for (int part = 0; part < Vectors; ++part) store(to + first + part * kLanes<T>, results[part]);
  }
}

template <class Combine, class T>
__attribute__((noinline)) void pool_adjacent(const Image<T> x, const T* from, Taps rows, Taps columns, T* to,
                                             int64_t count) {
  if (count < kVectorsTogether * kLanes<T>) return pool_vectors<Combine, 1>(x, from, rows, columns, to, count);
  pool_vectors<Combine, kVectorsTogether>(x, from, rows, columns, to, count);
}

// With a stride of 1, the whole windows of a row are adjacent in each plane, or in all of a channels-last image.
// Returns those that it pooled.
template <class Combine, class T>
Taps pool_whole_windows(const Image<T>& x, const Image<T>& y, const Taps& rows, const Slide& across, int64_t window_row,
                        int64_t windows) {
  const Taps whole = across.whole(windows);
  const int64_t step = x.column_stride, count = (whole.end - whole.begin) * step;
  const bool interleaved = step == x.channels && x.channel_stride == 1 && y.channel_stride == 1;
  if (across.stride != 1 || y.column_stride != step || (step != 1 && !interleaved) || count < kLanes<T>)
    return {0, 0, 1};
  for (int64_t channel = 0; channel < x.channels; channel += step) {
    T* to = y.data + channel * y.channel_stride + window_row * y.row_stride + whole.begin * step;
    pool_adjacent<Combine>(x, x.data + channel * x.channel_stride, rows, across.taps(whole.begin), to, count);
  }
  return whole;
}

template <class T, class Combine>
__attribute__((flatten)) void pool_row(const Call& call, int64_t image, int64_t window_row) {
  const Image<T> x(call.inputs[0], image), y(call.outputs[0], image);
  const Slide across(call, 1);
  const Taps rows = Slide(call, 0).taps(window_row);
  const int64_t windows = call.outputs[0].shape[3];
  const Taps done = pool_whole_windows<Combine>(x, y, rows, across, window_row, windows);
  for (int64_t window = 0; window < windows; ++window) {
    if (window >= done.begin && window < done.end) continue;
    const Taps columns = across.taps(window);
    if (x.channel_stride == 1 && y.channel_stride == 1 && x.channels >= kLanes<T>) {
      T* to = y.data + window_row * y.row_stride + window * y.column_stride;
      pool_adjacent<Combine>(x, x.data, rows, columns, to, x.channels);
      continue;
    }
    const auto pool = [&](auto from, auto to) {
      Vec<T> result = splat(Combine::template identity<T>);
      for_taps(rows, columns, [&](int64_t row, int64_t column) { result = Combine{}(result, from.get(row, column)); });
      to.put(window_row, window, result);
    };
    for_channels(pool, x, y);
  }
}

void run_pool(const Call& call, Team& team) {
  const Operand& y = call.outputs[0];
  if (y.count() == 0) return;
  const bool is_max = call.attrs[0] == 0;
  const auto pool = with_float(y.dtype, [&]<class T>(T) { return is_max ? &pool_row<T, Max> : &pool_row<T, Sum>; });
  const int64_t height = y.shape[2], elements = y.shape[1] * y.shape[3] * call.attrs[1] * call.attrs[2];
  for_ranges(team, y.shape[0] * height, elements, [&](int64_t begin, int64_t end, Worker) {
    for (int64_t row = begin; row < end; ++row) pool(call, row / height, row % height);
  });
}

// One window of the gradient. Only the rows of it that this task owns are written.
struct Window {
  int64_t row, column;
  Taps rows, owned_rows, columns;
};

template <class T, bool Whole>
HOLDALL_INLINE void send_to_all(const Window& window, Channels<T, Whole> g, Channels<T, Whole> dx) {
  const Vec<T> gradient = g.get(window.row, window.column);
  for_taps(window.owned_rows, window.columns,
           [&](int64_t row, int64_t column) { dx.put(row, column, dx.get(row, column) + gradient); });
}

// As in PyTorch, the first maximum wins, or else the last NaN.
template <class T, bool Whole>
HOLDALL_INLINE void send_to_max(const Window& window, Channels<T, Whole> x, Channels<T, Whole> g,
                                Channels<T, Whole> dx) {
  using Tap = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  Vec<T> best = splat(Max::identity<T>);
  Vec<Tap> winner{}, tap{};
  for_taps(window.rows, window.columns, [&](int64_t row, int64_t column) {
    const Vec<T> value = x.get(row, column);
    winner = value > best ? tap : winner;
    winner = value != value ? tap : winner;
    best = maximum(value, best);
    tap += 1;
  });
  const Vec<T> gradient = g.get(window.row, window.column);
  tap = Vec<Tap>{};
  for_taps({window.rows.begin, window.owned_rows.end, window.rows.step}, window.columns,
           [&](int64_t row, int64_t column) {
             if (row >= window.owned_rows.begin) {
               dx.put(row, column, dx.get(row, column) + (winner == tap ? gradient : Vec<T>{}));
             }
             tap += 1;
           });
}

// Each element of dx receives its windows in row-major order, however the rows are banded.
template <class T, bool IsMax>
__attribute__((flatten)) void pool_grad_band(const Call& call, int64_t image, int64_t top) {
  const Image<T> x(call.inputs[0], image), g(call.inputs[1], image), dx(call.outputs[0], image);
  const Slide down(call, 0), across(call, 1);
  const int64_t bottom = std::min(top + kBandRows, down.size);
  // Rows are cleared just before their first window, while that leaves them in the cache.
  int64_t cleared = top;
  const auto clear_until = [&](int64_t end) {
    for_taps({cleared, end, 1}, {0, across.size, 1},
             [&](int64_t row, int64_t column) { for_channels([&](auto to) { to.put(row, column, Vec<T>{}); }, dx); });
    cleared = std::max(cleared, end);
  };
  for (int64_t row = 0; row < call.inputs[1].shape[2]; ++row) {
    const Taps rows = down.taps(row), owned_rows = rows.within(top, bottom);
    if (owned_rows.empty()) continue;
    clear_until(owned_rows.end);
    for (int64_t column = 0, columns = call.inputs[1].shape[3]; column < columns; ++column) {
      const Window window{row, column, rows, owned_rows, across.taps(column)};
      if constexpr (IsMax) {
        for_channels([&](auto... channels) { send_to_max(window, channels...); }, x, g, dx);
      } else {
        for_channels([&](auto... channels) { send_to_all(window, channels...); }, g, dx);
      }
    }
  }
  clear_until(bottom);
}

void run_pool_grad(const Call& call, Team& team) {
  const Operand& dx = call.outputs[0];
  if (dx.count() == 0) return;
  const auto send = with_float(
      dx.dtype, [&]<class T>(T) { return call.attrs[0] == 0 ? &pool_grad_band<T, true> : &pool_grad_band<T, false>; });
  const int64_t bands = ceil_div(dx.shape[2], kBandRows), tasks = dx.shape[0] * bands;
  for_ranges(team, tasks, dx.count() / tasks, [&](int64_t begin, int64_t end, Worker) {
    for (int64_t band = begin; band < end; ++band) send(call, band / bands, band % bands * kBandRows);
  });
}

}  // namespace

// x[N, C, H, W] -> y[N, C, OH, OW], fastest when both lie channels-last, or with a stride of 1 when both are planes.
// Taps outside the image are skipped.
// attrs: kind (max, sum), then (height, width) pairs: kernel, stride, leading padding, dilation.
const Kernel pool_kernel{no_scratch, run_pool};

// x, g[N, C, OH, OW] -> dx[N, C, H, W], with the attrs of pool. A sum reads only the shape of x.
const Kernel pool_grad_kernel{no_scratch, run_pool_grad};

}  // namespace holdall::HOLDALL_ISA
