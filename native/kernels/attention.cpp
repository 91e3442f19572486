// inputs:  q[B, H, C, S, D], k[B, H, T, D], v[B, H, T, E], and those in attention_scores.h, which has the attrs.
// outputs: out[B, H, C, S, E] with dense rows, and stats[B, H, C, S, 2]: each row's maximum and sum of exponentials.
//
// out = softmax(scale * q k^T + mask) v, one block of keys after another. Between them `out` holds a row's total so
// far, which is scaled down when its maximum rises. A row of minus infinities gives zeros if `zero_empty_rows` is set
// and NaN otherwise.
#include <numeric>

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

enum Input : size_t { kQ, kK, kV, kOptional };

// What some rows have met so far. `fading` is what their totals from before the latest block are worth now.
template <class T>
struct Running {
  T maxima[kRowBlock], sums[kRowBlock] = {}, fading[kRowBlock];

  Running() { std::fill_n(maxima, kRowBlock, -kInfinity<T>); }
};

template <class T>
class Attention {
 public:
  Attention(const Call& call, Carver<T>& scratch)
      : call_(call),
        settings_(call, kOptional),
        sharing_(call.inputs[kQ].shape[2]),
        keys_(call.inputs[kK].shape[2]),
        depth_(call.inputs[kK].shape[3]),
        width_(call.inputs[kV].shape[3]),
        key_panels_(scratch.panels(depth_, std::min(keys_, kKeyBlock))),
        value_panels_(scratch.panels(std::min(keys_, kKeyBlock), width_)),
        queries_(scratch.rows(kRows, depth_)),
        scores_(scratch.rows(kRows, std::min(keys_, kKeyBlock))),
        mixed_(scratch.rows(kRows, width_)) {}

  void run(int64_t head, Range rows, bool has_next, Team& team, Worker worker) {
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
    const bool are_dense = call_.inputs[kK].strides[3] == 1 && call_.inputs[kV].strides[3] == 1;
    return std::is_same_v<T, float> && rows.count <= kMostThinRows && are_dense && depth_ <= kSumBlock;
  }

  void foresee(int64_t head, Range rows, Range keys, Range reach, bool has_next) {
    next_.clear();
    const bool goes_on = keys.end() < reach.end();
    if (!goes_on && !has_next) return;
    const Range next_keys = block_at(goes_on ? keys.end() : reach.begin, kKeyBlock, reach.end());
    for (const Input index : {kK, kV}) next_.add_keys<T>(call_.inputs[index], head + !goes_on, next_keys);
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

    const Matrix<T> k = head_of<T>(call_.inputs[kK], head).from(keys.begin, 0);
    const Matrix<T> v = head_of<T>(call_.inputs[kV], head).from(keys.begin, 0);
    const Panels<T> value_panels{value_panels_.data, keys.count};
    if (visible.count > 0) BlockRows<T>(call_.inputs[kQ], head, block).copy_to(queries_.data, queries_.pitch, depth_);
    if (thin && visible.count > 0) {
      if constexpr (std::is_same_v<T, float>) mix_few_rows(scoring, rows, k, v, keys, visible, running);
    } else {
      if (visible.count > 0 && !std::exchange(is_packed_, true)) {
        key_panels_.pack(k.transposed(), keys.count);
        value_panels.pack(v, width_);
      }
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

  void mix_few_rows(const Scoring<T>& scoring, int64_t rows, Matrix<T> k, Matrix<T> v, Range keys, Range visible,
                    Running<T>& running) const {
    const Range columns = block_at(visible.begin, round_up(visible.count, kLanes<T>), keys.count);
    const int64_t lead = std::min(visible.begin + kKeysAhead, keys_ - keys.begin - 1);
    Prefetcher later_keys(region_of(k.from(lead, 0), columns.count, depth_));
    Prefetcher values(region_of(v.from(visible.begin, 0), visible.count, width_));
    for_each_band(rows, [&](int64_t top, auto height) {
      score_unpacked<height>(scores_.from(top, 0), queries_.from(top, 0), k, depth_, columns, later_keys, values);
    });
    weigh(scoring, rows, visible, running);
    for_each_band(rows, [&](int64_t top, auto height) {
      mix_unpacked<height>(mixed_.from(top, 0), scores_.from(top, 0), v, visible, width_);
    });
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
  const int64_t sharing_, keys_, depth_, width_;
  const Panels<T> key_panels_, value_panels_;
  const Rows<T> queries_, scores_, mixed_;
  bool is_packed_ = false;
  Upcoming next_;
};

template <class T>
void attend(const Call& call, Team& team) {
  const Operand &q = call.inputs[kQ], &v = call.inputs[kV];
  const int64_t heads = q.shape[0] * q.shape[1], rows = rows_per_head(q), workers = team.workers();
  if (heads == 0 || rows == 0) return;
  // Packing the keys and values costs about as much as one tile of rows.
  const int64_t head_work = (rows + kTileRows) * (v.shape[2] + 1) * (q.shape[4] + v.shape[3] + 1);
  const int64_t task_heads = rows > kMostTaskRows ? 1 : heads_per_task(heads, head_work, workers);
  const int64_t to_share = task_heads > 1 ? 1 : workers / std::gcd(heads, workers);
  const int64_t task_rows = round_up(ceil_div(rows, round_up(ceil_div(rows, kMostTaskRows), to_share)), kRows);
  const int64_t parts = ceil_div(rows, task_rows);
  team.for_each(ceil_div(heads, task_heads) * parts, [&](int64_t task, Worker worker) {
    Carver<T> scratch(worker.scratch);
    Attention<T> attention(call, scratch);
    // Later queries often see more, and the short tasks should come last.
    const Range own_rows = block_at((parts - 1 - task % parts) * task_rows, task_rows, rows);
    const Range own_heads = block_at(task / parts * task_heads, task_heads, heads);
    for (int64_t head = own_heads.begin; head < own_heads.end(); ++head) {
      attention.run(head, own_rows, head + 1 < own_heads.end(), team, worker);
    }
  });
}

void attention(const Call& call, Team& team) {
  if (call.outputs[0].dtype == DType::f32) return attend<float>(call, team);
  attend<double>(call, team);
}

}  // namespace

const Kernel attention_kernel{carved_bytes<Attention>, attention};

}  // namespace holdall::HOLDALL_ISA
