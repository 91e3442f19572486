// inputs:  q[B, H, C, S, D], k[B, H, T, D], v[B, H, T, E], and those that attention_scores.h lists, as it does the attrs.
// outputs: out[B, H, C, S, E] with dense rows, and stats[B, H, C, S, 2]: each row's maximum and sum of exponentials.
//
// out = softmax(scale * q k^T + mask) v, one block of keys after another. Between them `out` holds a row's total so
// far, which is scaled down when its maximum rises. A row of minus infinities gives zeros if `zero_empty_rows` is set
// and NaN otherwise.
#include <numeric>

#include "kernels/attention_scores.h"
#include "kernels/kernels.h"
#include "kernels/vector_math.h"

namespace holdall::HOLDALL_ISA {
namespace {

// So many rows share one packing of the keys, and stay in the cache between two blocks of them.
constexpr int64_t kMostTaskRows = 12 * kRowBlock;

enum Input : size_t { kQ, kK, kV, kOptional };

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
        queries_(scratch.rows(kRowBlock, depth_)),
        scores_(scratch.rows(kRowBlock, std::min(keys_, kKeyBlock))),
        mixed_(scratch.rows(kRowBlock, width_)) {}

  void run(int64_t head, Range rows, bool has_next, Team& team, Worker worker) {
    const Range reach = start_rows(head, rows);
    int64_t key = reach.begin;
    do {
      const Range keys = block_at(key, kKeyBlock, reach.end());
      const bool last = keys.end() == reach.end();
      foresee(head, rows, keys, reach, has_next);
      is_packed_ = false;
      for (int64_t row = rows.begin; row < rows.end(); row += kRowBlock) {
        run_block(head, RowBlock(block_at(row, kRowBlock, rows.end()), sharing_), keys, last);
      }
      key += kKeyBlock;
    } while (key < reach.end() && !team.should_stop(worker));
  }

 private:
  // Resets the rows' statistics, and returns the keys that their spans reach, from the start of a block.
  Range start_rows(int64_t head, Range rows) const {
    const bool is_bounded = settings_.firsts != nullptr && settings_.outside == -kInfinity<T>;
    int64_t begin = is_bounded ? keys_ : 0, end = is_bounded ? 0 : keys_;
    for (int64_t top = rows.begin; top < rows.end(); top += kRowBlock) {
      const RowBlock block(block_at(top, kRowBlock, rows.end()), sharing_);
      const BlockRows<T> stats(call_.outputs[1], head, block);
      for (int64_t row = 0; row < block.count; ++row) stats[row][0] = -kInfinity<T>, stats[row][1] = 0;
      if (!is_bounded) continue;
      const BlockRows<int64_t> firsts(*settings_.firsts, head, block), ends(*settings_.ends, head, block);
      for (int64_t row = 0; row < block.count; ++row) {
        begin = std::min(begin, read(firsts[row])), end = std::max(end, read(ends[row]));
      }
    }
    end = std::min(end, keys_);
    begin = std::clamp<int64_t>(begin, 0, end) / kKeyBlock * kKeyBlock;
    return {begin, end - begin};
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

  void run_block(int64_t head, const RowBlock& block, Range keys, bool last) {
    const Scoring<T> scoring(settings_, head, block, keys, 0);
    const BlockRows<T> stats(call_.outputs[1], head, block), out(call_.outputs[0], head, block);
    const Range visible = scoring.visible_keys(stats);
    if (visible.count == 0 && !last) return;
    const Panels<T> value_panels{value_panels_.data, keys.count};
    if (visible.count > 0) {
      if (!std::exchange(is_packed_, true)) {
        key_panels_.pack(head_of<T>(call_.inputs[kK], head).from(keys.begin, 0).transposed(), keys.count);
        value_panels.pack(head_of<T>(call_.inputs[kV], head).from(keys.begin, 0), width_);
      }
      BlockRows<T>(call_.inputs[kQ], head, block).copy_to(queries_.data, queries_.pitch, depth_);
      multiply_rows(scores_, block.count, queries_.matrix(), {0, depth_}, key_panels_, in_whole_vectors<T>(visible),
                    next_);
    }
    T fading[kRowBlock] = {};
    weigh(scoring, block.count, visible, stats, fading);
    multiply_rows(mixed_, block.count, scores_.matrix(), visible, value_panels, in_whole_vectors<T>({0, width_}), next_);

    for (int64_t row = 0; row < block.count; ++row) {
      const T factor = last ? reciprocal_of(stats[row][1], settings_.zero_empty_rows || keys_ == 0) : 1;
      const T fade = fading[row], *mixed = mixed_[row];
      T* total = out[row];
      for (int64_t column = 0, width = width_; column < width; column += kLanes<T>) {
        Vec<T> sum = load(mixed + column);
        if (fade != 0) sum += load_up_to(total + column, width - column) * fade;
        // Adding zero settles the sign of a zero, which a block of hidden keys would change.
        store_up_to(total + column, sum * factor + T{0}, width - column);
      }
    }
  }

  // Turns the products into weights, and updates the statistics. `fading` gets what each earlier total is worth now.
  // Each pass goes over all rows, so that one row's fold of lanes overlaps the next row's work.
  void weigh(const Scoring<T>& scoring, int64_t rows, Range visible, const BlockRows<T>& stats, T* fading) const {
    for (int64_t row = 0; row < rows; ++row) {
      T *scores = scores_[row], &maximum = stats[row][0];
      Vec<T> highest = splat(maximum);
      scoring.for_each_vector(row, scores, scoring.within_span(row, visible), [&](int64_t key, Vec<T> score) {
        store(scores + key, score);
        highest = score > highest ? score : highest;
      });
      const T earlier = std::exchange(maximum, max_lanes<T>(highest));
      fading[row] = earlier - shift_for(maximum);
    }
    for (int64_t row = 0; row < rows; row += kLanes<T>) store(fading + row, exp_of_negative(load(fading + row)));
    for (int64_t row = 0; row < rows; ++row) {
      const Range own = scoring.within_span(row, visible);
      T* weights = scores_[row];
      stats[row][1] = stats[row][1] * fading[row] + exponentiate(weights, own, shift_for(stats[row][0]));
      clear_around(weights, visible, own);
      if (settings_.seeds == nullptr) continue;
      T factors[kKeyBlock];
      scoring.draw(row, in_whole_vectors<T>(own), factors);
      for (int64_t key = own.begin; key < own.end(); key += kLanes<T>) {
        store(weights + key, load(weights + key) * load(factors + key));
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
  const int64_t task_rows = round_up(ceil_div(rows, round_up(ceil_div(rows, kMostTaskRows), to_share)), kRowBlock);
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
