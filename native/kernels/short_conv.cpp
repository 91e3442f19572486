// A causal convolution of each channel by itself, in float32.
//
// inputs:  x[B, T, C] with dense rows, and weight[C, W], whose last tap is for a position's own number.
// outputs: y like x.
// attrs:   backwards, with which the other taps are for the later positions, and not the earlier.
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/matrix_copy.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kTaskChannels = 512, kTaskPositions = 64;

void short_conv(const Call& call, Team& team) {
  const Operand &x = call.inputs[0], &weight = call.inputs[1], &y = call.outputs[0];
  const int64_t length = x.shape[1], channels = x.shape[2], taps = weight.shape[1];
  const int64_t bands = ceil_div(channels, kTaskChannels), spans = ceil_div(length, kTaskPositions);
  const bool backwards = call.attrs[0] != 0;
  const int64_t step = backwards ? x.strides[1] : -x.strides[1];
  team.for_each(x.shape[0] * spans * bands, [&](int64_t task, Worker worker) {
    const int64_t first = task % bands * kTaskChannels, count = std::min(kTaskChannels, channels - first);
    const int64_t begin = task / bands % spans * kTaskPositions, text = task / bands / spans;
    float* const factors = typed<float>(worker.scratch);
    const Matrix<float> by_tap{typed<float>(weight.data), weight.strides[1], weight.strides[0]};
    copy_matrix(factors, kTaskChannels, by_tap.from(0, first), taps, count);
    for (int64_t t = begin; t < std::min(begin + kTaskPositions, length); ++t) {
      const float* from = typed<float>(x.data) + text * x.strides[0] + t * x.strides[1] + first;
      float* to = typed<float>(y.data) + text * y.strides[0] + t * y.strides[1] + first;
      const int64_t reach = std::min(taps - 1, backwards ? length - 1 - t : t);
      for (int64_t at = 0; at < count; at += kLanes<float>) {
        Vec<float> sum{};
        for (int64_t away = reach; away >= 0; --away) {
          const Vec<float> factor = load_up_to(factors + (taps - 1 - away) * kTaskChannels + at, count - at);
          sum = fma(load_up_to(from + away * step + at, count - at), factor, sum);
        }
        store_up_to(to + at, sum, count - at);
      }
    }
  });
}

size_t short_conv_scratch(const Call& call) { return call.inputs[1].shape[1] * kTaskChannels * sizeof(float); }

}  // namespace

const Kernel short_conv_kernel{short_conv_scratch, short_conv};

}  // namespace holdall::HOLDALL_ISA
