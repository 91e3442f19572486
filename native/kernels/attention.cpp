// inputs:  q[B, H, C, S, D], k[B, H, T, D], v[B, H, T, E], and those in attention_scores.h, which has the attrs.
// outputs: out[B, H, C, S, E] with dense rows, and stats[B, H, C, S, 2]: each row's maximum and sum of exponentials.
//
// out = softmax(scale * q k^T + mask) v, one block of keys after another. Between them `out` holds a row's total so
// far, which is scaled down when its maximum rises. A row of minus infinities gives zeros if `zero_empty_rows` is set
// and NaN otherwise.
//
// cached_attention is the same arithmetic over earlier keys and values too, which it finds as attention_pages.h says.
#include <numeric>

#include "kernels/attention_pages.h"
#include "kernels/attention_scores.h"
#include "kernels/attention_thin.h"
#include "kernels/kernels.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {
namespace {

// So many rows share one packing of the keys, and stay in the cache between two blocks of them.
constexpr int64_t kMostTaskRows = 768;
constexpr int64_t kRows = 8 * kTileRows;  // Of one step. No bit depends on it.

constexpr int64_t kKeysAhead = 32;  // Of those that a few rows are reading.

enum Input : size_t { kQ, kK, kV };

// Keys and values that are operands. `PagedKeys` is the other source of them, with the same members.
template <class T>
class OperandKeys {
 public:
  static constexpr size_t kInputs = 3;

  OperandKeys(const Call& call, Carver<T>&) : k_(call.inputs[kK]), v_(call.inputs[kV]) {}

  static int64_t count(const Call& call, int64_t) { return call.inputs[kK].shape[2]; }
  int64_t most_in_block() const { return std::min(k_.shape[2], kKeyBlock); }
  bool has_dense_rows() const { return k_.strides[3] == 1 && v_.strides[3] == 1; }

  void foresee(Upcoming& next, int64_t head, Range keys) const {
    next.add_keys<T>(k_, head, keys);
    next.add_keys<T>(v_, head, keys);
  }

  void pack(int64_t head, Range keys, Panels<T> key_panels, Panels<T> value_panels) const {
    key_panels.pack(head_of<T>(k_, head).from(keys.begin, 0).transposed(), keys.count);
    value_panels.pack(head_of<T>(v_, head).from(keys.begin, 0), v_.shape[3]);
  }

  // These two multiply a few rows by the `visible` ones of some keys, where those lie.
  void score(int64_t head, Range keys, Range visible, int64_t rows, Rows<T> queries, Rows<T> scores) const {
    const Matrix<T> k = head_of<T>(k_, head).from(keys.begin, 0), v = head_of<T>(v_, head).from(keys.begin, 0);
    const Range columns = block_at(visible.begin, round_up(visible.count, kLanes<T>), keys.count);
    const int64_t lead = std::min(visible.begin + kKeysAhead, k_.shape[2] - keys.begin - 1), depth = k_.shape[3];
    Prefetcher later_keys(region_of(k.from(lead, 0), columns.count, depth));
    Prefetcher values(region_of(v.from(visible.begin, 0), visible.count, v_.shape[3]));
    for_each_band(rows, [&](int64_t top, auto height) {
      score_unpacked<height>(scores.from(top, 0), queries.from(top, 0), k, depth, columns, later_keys, values);
    });
  }

  void mix(int64_t head, Range keys, Range visible, int64_t rows, Rows<T> weights, Rows<T> mixed) const {
    const Matrix<T> v = head_of<T>(v_, head).from(keys.begin + visible.begin, 0);
    multiply_unpacked(mixed, rows, weights.from(0, visible.begin), Unpacked{v, visible.count, v_.shape[3]});
  }

 private:
  const Operand &k_, &v_;
};

// What some rows have met so far. `fading` is what their totals from before the latest block are worth now.
template <class T>
struct Running {
  T maxima[kRowBlock], sums[kRowBlock] = {}, fading[kRowBlock];

  Running() { std::fill_n(maxima, kRowBlock, -kInfinity<T>); }
};

template <class T, class Keys>
class Attention {
 public:
  Attention(const Call& call, Carver<T>& scratch)
      : call_(call),
        settings_(call, Keys::kInputs),
        source_(call, scratch),
        sharing_(call.inputs[kQ].shape[2]),
        depth_(call.inputs[kK].shape[3]),
        width_(call.inputs[kV].shape[3]),
        key_panels_(scratch.panels(depth_, source_.most_in_block())),
        value_panels_(scratch.panels(source_.most_in_block(), width_)),
        queries_(scratch.rows(kRows, depth_)),
        scores_(scratch.rows(kRows, source_.most_in_block())),
        mixed_(scratch.rows(kRows, width_)) {}

  void run(int64_t head, Range rows, bool has_next, Team& team, Worker worker) {
    keys_ = Keys::count(call_, head);
    const Range reach = reach_of(head, rows);
    int64_t key = reach.begin;
    do {
      const Range keys = block_at(key, kKeyBlock, reach.end());
      foresee(head, rows, keys, reach, has_next);
      is_packed_ = false;
      for (int64_t row = rows.begin; row < rows.end(); row += kRows) {
        const RowBlock block(block_at(row, kRows, rows.end()), sharing_);
        run_block(head, block, keys, key == reach.begin, keys.end() == reach.end(), is_thin(rows));
      }
      key += kKeyBlock;
    } while (key < reach.end() && !team.should_stop(worker));
  }

 private:
  // The keys that the rows' spans reach, from the start of a block.
  Range reach_of(int64_t head, Range rows) const {
    if (settings_.firsts == nullptr || settings_.outside != -kInfinity<T> || keys_ <= kKeyBlock) return {0, keys_};
    int64_t begin = keys_, end = 0;
    for (int64_t top = rows.begin; top < rows.end(); top += kRowBlock) {
      const RowBlock block(block_at(top, kRowBlock, rows.end()), sharing_);
      const BlockRows<int64_t> firsts(*settings_.firsts, head, block), ends(*settings_.ends, head, block);
      for (int64_t row = 0; row < block.count; ++row) {
        begin = std::min(begin, read(firsts[row])), end = std::max(end, read(ends[row]));
      }
    }
    end = std::min(end, keys_);
    begin = std::clamp<int64_t>(begin, 0, end) / kKeyBlock * kKeyBlock;
    return {begin, end - begin};
  }

  // Whether the rows are too few to repay packing, as in decoding.
  bool is_thin(Range rows) const {
    return std::is_same_v<T, float> && rows.count <= kMostThinRows && source_.has_dense_rows() && depth_ <= kSumBlock;
  }

  void foresee(int64_t head, Range rows, Range keys, Range reach, bool has_next) {
    next_.clear();
    const bool goes_on = keys.end() < reach.end();
    if (!goes_on && !has_next) return;
    const Range next_keys = block_at(goes_on ? keys.end() : reach.begin, kKeyBlock, reach.end());
    source_.foresee(next_, head + !goes_on, next_keys);
    if (!goes_on) {
      next_.add_rows<T>(call_.inputs[kQ], head + 1, rows);
      next_.add_rows<T>(call_.outputs[0], head + 1, rows, Use::write);
    }
    next_.spread_over(rows.count * keys.count * (depth_ + width_) * 2 / 3);
  }

  void run_block(int64_t head, const RowBlock& block, Range keys, bool first, bool last, bool thin) {
    const Scoring<T> scoring(settings_, head, block, keys, 0);
    const BlockRows<T> stats(call_.outputs[1], head, block), out(call_.outputs[0], head, block);
    const int64_t rows = block.count;
    Running<T> running;
    for (int64_t row = 0; !first && row < rows; ++row) {
      running.maxima[row] = stats[row][0], running.sums[row] = stats[row][1];
    }
    const Range visible = scoring.visible_keys({0, rows}, running.maxima);
    if (visible.count == 0 && !first && !last) return;

    const Panels<T> value_panels{value_panels_.data, keys.count};
    if (visible.count > 0) BlockRows<T>(call_.inputs[kQ], head, block).copy_to(queries_.data, queries_.pitch, depth_);
    if (thin && visible.count > 0) {
      if constexpr (std::is_same_v<T, float>) {
        source_.score(head, keys, visible, rows, queries_, scores_);
        weigh(scoring, rows, visible, running);
        source_.mix(head, keys, visible, rows, scores_, mixed_);
      }
    } else {
      if (visible.count > 0 && !std::exchange(is_packed_, true)) source_.pack(head, keys, key_panels_, value_panels);
      multiply_rows(scores_, rows, queries_.matrix(), {0, depth_}, key_panels_, in_whole_vectors<T>(visible), next_);
      weigh(scoring, rows, visible, running);
      multiply_rows(mixed_, rows, scores_.matrix(), visible, value_panels, in_whole_vectors<T>({0, width_}), next_);
    }

    const bool zero_empty_rows = settings_.zero_empty_rows || keys_ == 0;
    for (int64_t row = 0, width = width_; row < rows; ++row) {
      T *total = out[row], *statistics = stats[row];
      statistics[0] = running.maxima[row], statistics[1] = running.sums[row];
      const T factor = last ? reciprocal_of(running.sums[row], zero_empty_rows) : 1;
      const T fade = running.fading[row], *mixed = mixed_[row];
      // Adding zero settles the sign of a zero, which a block of hidden keys would change.
      int64_t column = 0;
      for (; fade == 0 && column + kLanes<T> <= width; column += kLanes<T>) {
        store(total + column, load(mixed + column) * factor + T{0});
      }
      for (; column < width; column += kLanes<T>) {
        Vec<T> sum = load(mixed + column);
        if (fade != 0) sum += load_up_to(total + column, width - column) * fade;
        store_up_to(total + column, sum * factor + T{0}, width - column);
      }
    }
  }

  // Turns the products into weights, and brings `running` up to date. Each pass goes over all rows, so that one row's
  // fold of lanes overlaps the next row's work.
  void weigh(const Scoring<T>& scoring, int64_t rows, Range visible, Running<T>& running) const {
    const Rows<T> scores = scores_;
    T shifts[kRowBlock], sums[kRowBlock] = {};
    std::copy_n(running.maxima, kRowBlock, running.fading);
    for (int64_t row = 0; row < rows; ++row) {
      Vec<T> highest = splat(running.maxima[row]);
      scoring.for_each_vector(row, scores[row], visible, [&highest, own = scores[row]](int64_t key, Vec<T> score) {
        store(own + key, score);
        highest = score > highest ? score : highest;
      });
      running.maxima[row] = max_lanes<T>(highest);
    }
    for (int64_t row = 0; row < kRowBlock; ++row) shifts[row] = shift_for(running.maxima[row]);
    for (int64_t row = 0; row < rows; ++row) sums[row] = exponentiate(scores[row], visible, shifts[row]);
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      const Vec<T> fading = exp_of_negative(load(running.fading + row) - load(shifts + row));
      store(running.fading + row, fading);
      store(running.sums + row, load(running.sums + row) * fading + load(sums + row));
    }
    for (int64_t row = 0; settings_.seeds != nullptr && row < rows; ++row) {
      T factors[kKeyBlock];
      scoring.draw(row, in_whole_vectors<T>(visible), factors);
      for (int64_t key = visible.begin; key < visible.end(); key += kLanes<T>) {
        store(scores[row] + key, load(scores[row] + key) * load(factors + key));
      }
    }
  }

  // Returns the sum. A key's lane follows from its index alone, so hidden keys change no bit.
  static HOLDALL_INLINE T exponentiate(T* scores, Range keys, T shift) {
    Vec<T> sum{};
    for (int64_t key = keys.begin; key < keys.end(); key += kLanes<T>) {
      const Vec<T> weight = exp_of_negative(load(scores + key) - shift);
      store(scores + key, weight);
      sum += weight;
    }
    return sum_lanes<T>(sum);
  }

  const Call& call_;
  const Settings<T> settings_;
  const Keys source_;
  const int64_t sharing_, depth_, width_;
  const Panels<T> key_panels_, value_panels_;
  const Rows<T> queries_, scores_, mixed_;
  int64_t keys_ = 0;  // Of the head in hand.
  bool is_packed_ = false;
  Upcoming next_;
};

template <class T>
using PlainAttention = Attention<T, OperandKeys<T>>;

template <class T, class Keys>
void attend(const Call& call, Team& team) {
  const Operand &q = call.inputs[kQ], &v = call.inputs[kV];
  const int64_t heads = q.shape[0] * q.shape[1], rows = rows_per_head(q), workers = team.workers();
  if (heads == 0 || rows == 0) return;
  // Packing the keys and values costs about as much as one tile of rows.
  const int64_t head_work = (rows + kTileRows) * (Keys::count(call, 0) + 1) * (q.shape[4] + v.shape[3] + 1);
  const int64_t task_heads = rows > kMostTaskRows ? 1 : heads_per_task(heads, head_work, workers);
  const int64_t to_share = task_heads > 1 ? 1 : workers / std::gcd(heads, workers);
  const int64_t task_rows = round_up(ceil_div(rows, round_up(ceil_div(rows, kMostTaskRows), to_share)), kRows);
  const int64_t parts = ceil_div(rows, task_rows);
  team.for_each(ceil_div(heads, task_heads) * parts, [&](int64_t task, Worker worker) {
    Carver<T> scratch(worker.scratch);
    Attention<T, Keys> attention(call, scratch);
    // Later queries often see more, and the short tasks should come last.
    const Range own_rows = block_at((parts - 1 - task % parts) * task_rows, task_rows, rows);
    const Range own_heads = block_at(task / parts * task_heads, task_heads, heads);
    for (int64_t head = own_heads.begin; head < own_heads.end(); ++head) {
      attention.run(head, own_rows, head + 1 < own_heads.end(), team, worker);
    }
  });
}

void attention(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return attend<float, OperandKeys<float>>(call, team);
  attend<double, OperandKeys<double>>(call, team);
}

size_t cached_attention_scratch(const Call& call) {
  Carver<float> scratch(nullptr);
  const Attention<float, PagedKeys> unused(call, scratch);
  return scratch.bytes();
}

}  // namespace

const Kernel attention_kernel{carved_bytes<PlainAttention>, attention};
const Kernel cached_attention_kernel{cached_attention_scratch, attend<float, PagedKeys>};

}  // namespace holdall::HOLDALL_ISA
