// The keys and values of cached_attention: those in a cache's pages, and the new ones after them.
//
// inputs: q, the five that cache_pages.h lists, and those in attention_scores.h. A key's number is its position.
// The new ones are rounded as the cache will keep them, so no bit shows whether a key was new.
#pragma once

#include "kernels/attention_thin.h"
#include "kernels/cache_pages.h"

namespace holdall::HOLDALL_ISA {

static_assert(kKeyBlock % kPageKeys == 0 && kPageKeys % kLanes<float> == 0);

class PagedKeys {
 public:
  static constexpr size_t kInputs = 6;

  PagedKeys(const Call& call, Carver<float>& scratch)
      : cache_(&call.inputs[1]),
        depth_(cache_.features(Cache::kKeys)),
        width_(cache_.features(Cache::kValues)),
        spare_(scratch.array(kPageKeys * std::max(depth_, width_))) {}

  static int64_t count(const Call& call, int64_t head) {
    const Cache cache(&call.inputs[1]);
    return cache.is_empty() ? 0 : cache.positions(head).end;
  }

  int64_t most_in_block() const { return kKeyBlock; }
  bool has_dense_rows() const { return true; }
  void foresee(Upcoming&, int64_t, Range) const {}

  void pack(int64_t head, Range keys, Panels<float> key_panels, Panels<float> value_panels) const {
    constexpr int64_t lanes = kLanes<float>;
    cache_.with_stored([&]<class Stored>(Stored) {
      for (int64_t key = 0; key < keys.count; key += kPageKeys) {
        const Stored* from = page<Stored>(head, keys.begin + key, Cache::kKeys);
        for (int64_t term = 0; term < depth_; ++term, from += kPageKeys) {
          HOLDALL_UNROLL
          for (int slot = 0; slot < kPageKeys; slot += lanes) {
            store(key_panels.at(term, key + slot), load_kept(from + slot, lanes));
          }
        }
        from = page<Stored>(head, keys.begin + key, Cache::kValues);
        for (int64_t term = key; term < std::min(key + kPageKeys, keys.count); ++term, from += width_) {
          for (int64_t column = 0; column < width_; column += lanes) {
            store(value_panels.at(term, column), load_kept(from + column, width_ - column));
          }
        }
      }
    });
  }

  void score(int64_t head, Range keys, Range visible, int64_t rows, Rows<float> queries, Rows<float> scores) const {
    cache_.with_stored([&]<class Stored>(Stored) {
      const int64_t first = visible.begin / kPageKeys * kPageKeys;
      for (int64_t key = first; key < visible.end(); key += kPageKeys) {
        const Stored* from = page<Stored>(head, keys.begin + key, Cache::kKeys);
        const Stored* next = key + kPageKeys < visible.end()
                                 ? cache_.at<Stored>(head, keys.begin + key + kPageKeys, Cache::kKeys)
                                 : cache_.at<Stored>(head, keys.begin + first, Cache::kValues);
        const Unpacked<Stored> right{{from, kPageKeys, 1}, depth_, kPageKeys, false, next};
        multiply_unpacked(scores.from(0, key), rows, queries, right);
      }
    });
  }

  void mix(int64_t head, Range keys, Range visible, int64_t rows, Rows<float> weights, Rows<float> mixed) const {
    cache_.with_stored([&]<class Stored>(Stored) {
      for (int64_t key = visible.begin, end; key < visible.end(); key = end) {
        const int64_t slot = key % kPageKeys, first = keys.begin + key - slot;
        end = std::min(key - slot + kPageKeys, visible.end());
        const Stored* from = page<Stored>(head, first, Cache::kValues) + slot * width_;
        const Stored* next = cache_.at<Stored>(head, first + kPageKeys, end < visible.end() ? Cache::kValues : Cache::kKeys);
        const Unpacked<Stored> right{{from, width_, 1}, end - key, width_, key > visible.begin, next};
        multiply_unpacked(mixed, rows, weights.from(0, key), right);
      }
    });
  }

 private:
  // One part of the page that starts at a position, as it will be once the new keys are stored. It lasts until the next.
  template <class Stored>
  const Stored* page(int64_t head, int64_t first, Cache::Part part) const {
    const Stored* kept = cache_.at<Stored>(head, first, part);
    const int64_t old = cache_.positions(head).begin - first, bytes = kPageKeys * cache_.features(part) * sizeof(Stored);
    if (old >= kPageKeys) return kept;
    Stored* spare = reinterpret_cast<Stored*>(spare_);
    if (old > 0) {
      std::memcpy(spare, kept, part == Cache::kKeys ? bytes : bytes / kPageKeys * old);
    } else if (part == Cache::kKeys) {
      std::memset(spare, 0, bytes);
    }
    cache_.put_new(spare, head, first, part);
    return spare;
  }

  const Cache cache_;
  const int64_t depth_, width_;
  float* const spare_;
};

}  // namespace holdall::HOLDALL_ISA
