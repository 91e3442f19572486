#include "plan/pack_search.h"

#include <bit>
#include <cmath>
#include <random>

#include "plan/pack_skyline.h"

namespace holdall::packing {
namespace {

constexpr int64_t kFailuresPerRestart = 100;
constexpr double kSectionMemory = 0.9;  // The share of blame that outlasts a restart.
constexpr double kBufferMemory = 0.98;
constexpr double kBlamePerRestart = 0.5;
constexpr double kPriorityNoise = 0.5;
constexpr double kBonusPerFlushEdge = 4;
constexpr double kForced = -1;  // Below the cost of any real choice.
constexpr int32_t kNoBuffer = -1;

// 1, 1, 2, 1, 1, 2, 4, ...: within a logarithm of the best fixed limit, whatever that is (Luby et al., 1993).
int64_t luby(uint64_t term) {
  while (!std::has_single_bit(term + 1)) term -= std::bit_floor(term) - 1;
  return int64_t(term + 1) / 2;
}

// Priorities use only operations that IEEE 754 rounds exactly, so that every machine ranks buffers alike.
double sixteenth_root(double value) { return std::sqrt(std::sqrt(std::sqrt(std::sqrt(value)))); }
double square(double value) { return value * value; }

enum class Ranking { area, lifetime, size };
enum class Focus { least_slack, fewest_options, lowest_valley };
enum class Outcome { solved, impossible, abandoned };

// The move to make in a valley. The valley with the lowest cost goes first.
struct Choice {
  Range valley;
  double cost;
  int32_t buffer;  // With kNoBuffer, the valley is filled.
};

class Search {
 public:
  Search(const Problem& problem, int64_t capacity, StepClock& clock)
      : buffers_(problem.buffers),
        capacity_(capacity),
        clock_(clock),
        skyline_(problem, capacity, clock),
        section_blame_(problem.sections()),
        buffer_blame_(buffers_.size()),
        priorities_(buffers_.size()),
        cover_changes_(problem.sections() + 1) {}

  std::optional<Layout> run(int64_t deadline) {
    for (uint64_t restart = 0; clock_.now() < deadline; ++restart) {
      focus_ = Focus(restart % 3);
      rank(Ranking(restart == 0 ? 0 : random_() % 3));
      const Outcome outcome = descend(kFailuresPerRestart * luby(restart + 1), deadline);
      if (outcome == Outcome::solved) return skyline_.layout();
      if (outcome == Outcome::impossible) break;
      update_blame();
      skyline_.clear();
    }
    return std::nullopt;
  }

 private:
  double uniform() { return double(random_() >> 11) * 0x1p-53; }

  void rank(Ranking ranking) {
    for (size_t index = 0; index < buffers_.size(); ++index) {
      const double width = lifetime(buffers_[index]).width(), bytes = double(buffers_[index].bytes);
      const double merit = ranking == Ranking::area       ? width * bytes
                           : ranking == Ranking::lifetime ? width * sixteenth_root(bytes)
                                                          : bytes * sixteenth_root(width);
      const double boost = square(square(square(1 + buffer_blame_[index] / 8)));
      priorities_[index] = merit * boost * (1 + kPriorityNoise * uniform());
    }
    clock_.advance(40 * std::ssize(buffers_));
  }

  void update_blame() {
    for (double& blame : section_blame_) blame *= kSectionMemory;
    for (int32_t index = 0; index < std::ssize(buffers_); ++index) {
      buffer_blame_[index] *= kBufferMemory;
      if (!skyline_.is_placed(index) && lifetime(buffers_[index]).meets(conflict_)) {
        buffer_blame_[index] += kBlamePerRestart * uniform();
      }
    }
  }

  Outcome descend(int64_t failures_left, int64_t deadline) {
    const size_t most_moves = 8 * buffers_.size() + 4096;  // Bans alone could take quadratic memory.
    while (!skyline_.is_complete()) {
      if (clock_.now() >= deadline || skyline_.moves() > most_moves) return Outcome::abandoned;
      if (update_choices()) {
        const Choice& choice = *std::ranges::min_element(choices_, {}, &Choice::cost);
        choice.buffer == kNoBuffer ? skyline_.fill(choice.valley) : skyline_.place(choice.buffer);
      } else if (failures_left-- == 0) {
        return Outcome::abandoned;
      } else if (!skyline_.backtrack(conflict_)) {
        return Outcome::impossible;
      }
    }
    return Outcome::solved;
  }

  // Looks again at the valleys that moves have touched. Returns false, with `conflict_` set, if one is a dead end.
  bool update_choices() {
    Range stale = skyline_.with_walls(skyline_.changed());
    while (skyline_.continues_level(stale.begin)) --stale.begin;
    while (skyline_.continues_level(stale.end)) ++stale.end;
    clock_.advance(40 + 2 * int64_t(stale.width()) + 3 * std::ssize(choices_));
    std::erase_if(choices_, [&](const Choice& choice) { return choice.valley.meets(stale); });
    for (int32_t begin = stale.begin; begin < stale.end;) {
      Range level{begin, begin + 1};
      while (skyline_.continues_level(level.end)) ++level.end;
      const int64_t wall = std::min(skyline_.left_wall(level), skyline_.right_wall(level));
      if (wall > skyline_.floor(begin) && !examine(level, wall)) return false;
      begin = level.end;
    }
    skyline_.forget_changes();
    return true;
  }

  // Adds the valley's choice, unless it is finished. Returns false if it is a dead end.
  bool examine(Range valley, int64_t wall) {
    const int64_t floor = skyline_.floor(valley.begin);
    int64_t smallest_banned = kEndlessWall, least_waste = wall - floor;
    candidates_.clear();
    clock_.advance(40 + 2 * skyline_.starting_in(valley).width());
    for (auto [index, end] = skyline_.starting_in(valley); index < end; ++index) {
      const Buffer& buffer = buffers_[index];
      if (skyline_.is_placed(index) || buffer.end > valley.end) continue;
      const bool is_banned = skyline_.is_banned(index, floor);
      // A buffer that outlives all that it meets may as well lie beneath them.
      if (wall == kEndlessWall && lifetime(buffer).width() == valley.width()) {
        return is_banned ? fail(valley, valley) : offer({valley, kForced, index});
      }
      if (is_banned) {
        smallest_banned = std::min(smallest_banned, buffer.bytes);
      } else {
        candidates_.push_back(index);
        least_waste = std::min(least_waste, buffer.bytes);
      }
    }
    if (!candidates_.empty()) return choose(valley, least_waste);
    if (wall == kEndlessWall) return smallest_banned == kEndlessWall || fail(valley, valley);
    // A buffer that fits in the waste could be moved there, and that has been refuted.
    if (smallest_banned <= least_waste) return fail(valley, valley);
    for (int32_t section = valley.begin; section < valley.end; ++section) {
      if (skyline_.slack(section) < least_waste) return fail(valley, {section, section + 1});
    }
    return offer({valley, kForced, kNoBuffer});
  }

  // Picks a candidate for the valley's hardest section. A section that none covers wastes `least_waste` or more.
  bool choose(Range valley, int64_t least_waste) {
    clock_.advance(3 * int64_t(valley.width()) + 4 * std::ssize(candidates_));
    std::fill_n(cover_changes_.begin() + valley.begin, valley.width() + 1, 0);
    for (const int32_t index : candidates_) {
      ++cover_changes_[buffers_[index].begin];
      --cover_changes_[buffers_[index].end];
    }
    double least_cost = std::numeric_limits<double>::infinity();
    int32_t hardest = valley.begin, covers = 0;
    for (int32_t section = valley.begin; section < valley.end; ++section) {
      covers += cover_changes_[section];
      const int32_t options = covers + (skyline_.slack(section) >= least_waste);
      if (options == 0) return fail(valley, {section, section + 1});
      if (covers == 0) continue;
      const double cost = options == 1 ? kForced : cost_of(section, options);
      if (cost < least_cost) least_cost = cost, hardest = section;
    }
    if (focus_ == Focus::lowest_valley && least_cost != kForced) least_cost = double(skyline_.floor(hardest));
    return offer({valley, least_cost, best_candidate(valley, hardest)});
  }

  double cost_of(int32_t section, int32_t options) const {
    const double room = focus_ == Focus::least_slack ? double(skyline_.slack(section)) + 0.01 * double(capacity_) : 1;
    return room * options / (1 + section_blame_[section]);
  }

  // Edges flush with the walls keep the skyline simple, which leaves room for long buffers.
  int32_t best_candidate(Range valley, int32_t section) const {
    const int64_t floor = skyline_.floor(section);
    const int64_t left_depth = skyline_.left_wall(valley) - floor, right_depth = skyline_.right_wall(valley) - floor;
    int32_t best = kNoBuffer;
    double best_priority = 0;
    for (const int32_t index : candidates_) {
      const Buffer& buffer = buffers_[index];
      if (buffer.begin > section) break;
      if (buffer.end <= section) continue;
      const int flush_edges = (buffer.begin == valley.begin) * (1 + (buffer.bytes == left_depth)) +
                              (buffer.end == valley.end) * (1 + (buffer.bytes == right_depth));
      const double priority = priorities_[index] * (1 + kBonusPerFlushEdge * flush_edges);
      if (priority > best_priority) best_priority = priority, best = index;
    }
    return best;
  }

  bool offer(const Choice& choice) {
    choices_.push_back(choice);
    return true;
  }

  bool fail(Range valley, Range blamed) {
    conflict_ = skyline_.with_walls(valley);
    const double share = 1.0 / blamed.width();
    for (int32_t section = blamed.begin; section < blamed.end; ++section) section_blame_[section] += share;
    return false;
  }

  const std::vector<Buffer>& buffers_;
  const int64_t capacity_;
  StepClock& clock_;
  Skyline skyline_;
  std::mt19937_64 random_;
  Focus focus_{};
  Range conflict_{};
  std::vector<double> section_blame_, buffer_blame_, priorities_;
  std::vector<Choice> choices_;
  std::vector<int32_t> candidates_, cover_changes_;  // Scratch for one valley.
};

}  // namespace

std::optional<Layout> search(const Problem& problem, int64_t capacity, int64_t deadline, StepClock& clock) {
  if (capacity < problem.max_live_bytes) return std::nullopt;
  return Search(problem, capacity, clock).run(deadline);
}

}  // namespace holdall::packing
