#include "kernels/product.h"

#include "kernels/product_division.h"
#include "kernels/product_relief.h"
#include "kernels/product_sheet.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kManyRows = 40 * kTileRows;

// The right factor is packed this many columns at a time, which stay in the second-level cache. Many rows take at least
// four tiles, which share the cost of setting up a band. Few would wait longer for their first group than they saved.
template <class T>
constexpr int64_t group_columns(int64_t rows) {
  constexpr int64_t narrow = 2 * kSpanBytes / sizeof(T);
  return rows < kManyRows ? narrow : std::max<int64_t>(narrow, 4 * kTileColumns<T>);
}

// Stored panels are shared out so many columns at a time: whole panels, and whole tiles.
template <class T>
constexpr int64_t kStoredStep = std::max(kTileColumns<T>, kStoredColumns);

// The rows of a task share the cost of packing the right factor. Fewer fit if the left factor is copied to scratch.
// More of those would be a little faster, but every plan pays for the scratch, however small its pieces.
constexpr int64_t kMaxTaskRows = 96 * kTileRows;
constexpr int64_t kMaxCopiedRows = 64 * kTileRows;
// A sheet fetches each band ahead of its use, so its rows need not stay in the second-level cache.
constexpr int64_t kMaxSheetRows = 192 * kTileRows;

// Memory delivers about one span in the time that a tile takes for this many multiply-adds of vectors.
constexpr int64_t kWorkPerSpan = 128;

// The next group is fetched by the last bands of this one, or their rows would push it out of the cache again.
constexpr int64_t kFetchingBands = 12;

struct ScratchLayout {
  int64_t left_pitch;
  int64_t left_offset;
  int64_t places_offset;
  int64_t bytes;
};

template <class T>
ScratchLayout lay_out_scratch(int64_t rows, int64_t depth, int64_t columns, bool copies_left) {
  ScratchLayout layout;
  depth = std::min(depth, kMaxChunkDepth);
  columns = std::min(columns, group_columns<T>(rows));
  const int64_t right_elements = Panels<T>::elements(depth, columns) + depth * kLanes<T>;
  layout.left_pitch = round_up(depth + kLanes<T>, kLineBytes / sizeof(T));
  layout.left_offset = round_up(right_elements * sizeof(T), kAlignment);
  rows = std::min(rows, copies_left ? kMaxCopiedRows : kMaxSheetRows);
  layout.places_offset = layout.left_offset + (copies_left ? rows * layout.left_pitch * sizeof(T) : 0);
  layout.bytes = layout.places_offset + (1 + kMaxAddends) * rows * sizeof(T*);
  return layout;
}

// Computes one block of the output.
template <class T>
class BlockTask {
 public:
  BlockTask(const Product<T>& product, const ScratchLayout& layout, std::byte* scratch, int64_t item, Range rows)
      : product_(product),
        item_(item),
        rows_(rows),
        spare_(reinterpret_cast<T*>(scratch + layout.left_offset)),
        spare_pitch_(layout.left_pitch) {
    band_.right.data = reinterpret_cast<T*>(scratch);
    band_.ceiling = product.ceiling;
    for (int operand = 0; operand <= product.addend_count; ++operand) {
      places_[operand].starts = reinterpret_cast<const T**>(scratch + layout.places_offset) + operand * rows.count;
      product.locate(operand, item, rows, places_[operand]);
    }
  }

  // With a `progress`, other workers may take some of the columns.
  void run(Range terms, Range columns, Progress* progress) {
    Chunk chunk = product_.depth > 0 ? product_.chunk_at(terms.begin) : Chunk{0, 0, 1};
    if (chunk.depth > 0) {
      // Nothing runs before the first group, but a burst of prefetches still beats a series of misses.
      Prefetcher(product_.right_region(item_, chunk, first_group(columns))).fetch(INT64_MAX);
    }
    for (;;) {
      const bool last = chunk.end() == terms.end();
      const Chunk next = last ? Chunk{} : product_.chunk_at(chunk.end());
      run_chunk(chunk, next, columns, progress);
      if (last) return;
      chunk = next;
    }
  }

 private:
  // A region that is fetched in equal shares by the bands of one group.
  struct Supply {
    Prefetcher spans;
    int64_t share = 0;

    Supply() = default;
    Supply(Prefetcher all, Range rows) : spans(all), share(ceil_div(all.left(), ceil_div(rows.count, kTileRows))) {}
  };

  Range fetching_rows() const {
    const int64_t count = std::min(rows_.count, kFetchingBands * kTileRows);
    return {rows_.count - count, count};
  }

  // With no packing to repay, few rows do best on few columns, since less is then fetched before any arithmetic.
  Range first_group(Range columns) const {
    const int64_t most = product_.stored ? round_up(rows_.count, kStoredStep<T>) : columns.count;
    return {columns.begin, std::min({most, group_columns<T>(rows_.count), columns.count})};
  }

  void run_chunk(Chunk chunk, Chunk next, Range& columns, Progress* progress) {
    const bool last = chunk.end() == product_.depth;
    const Matrix<T> left =
        chunk.depth > 0 ? product_.left(item_, rows_, chunk, spare_, spare_pitch_) : Matrix<T>{spare_, 0, 0};
    band_.depth = band_.right.depth = chunk.depth;
    band_.block = chunk.block;
    band_.resume = product_.resume || chunk.begin > 0;
    band_.addend_count = last ? product_.addend_count : 0;
    band_.relu = last && product_.relu;

    for (Range rest = columns; rest.count > 0;) {
      if (progress != nullptr) {
        const int64_t end = progress->claim(chunk, first_group(rest));
        columns.count = end - columns.begin;
        if ((rest.count = end - rest.begin) == 0) return;
      }
      const Range group = first_group(rest);
      rest = {group.end(), rest.count - group.count};
      Prefetcher next_right;
      next_left_ = {};
      if (rest.count > 0 && chunk.depth > 0) {
        next_right = Prefetcher(product_.right_region(item_, chunk, first_group(rest)));
      } else if (next.depth > 0) {
        next_right = Prefetcher(product_.right_region(item_, next, first_group(columns)));
        if (product_.copies_left) next_left_ = {Prefetcher(product_.left_region(item_, rows_, next)), rows_};
      }
      const bool cold = group.begin == columns.begin || product_.refetches_left;
      if (!product_.copies_left && cold && rows_.count > kTileRows && chunk.depth > 0) {
        // Rows that are used in place are fetched one band ahead of their first use.
        const Range later{rows_.begin + kTileRows, rows_.count - kTileRows};
        next_left_ = {Prefetcher(product_.left_region(item_, later, chunk)), later};
      }
      if (product_.stored) {
        band_.stored = product_.stored.from(chunk.begin, group.begin);
      } else if (chunk.depth > 0) {
        pack(chunk, group, next_right);
      }
      next_right_ = {next_right, fetching_rows()};
      run_group(left, group);
    }
  }

  // Few rows leave too little arithmetic to hide the next group behind, and then the packing takes a part.
  void pack(Chunk chunk, Range group, Prefetcher& next_group) {
    const int64_t hidden = rows_.count * chunk.depth * ceil_div(group.count, kLanes<T>) / kWorkPerSpan;
    Prefetcher ahead = next_group.take(next_group.left() - hidden);
    product_.pack_right(item_, chunk, group, band_.right, ahead.left() > 0 ? &ahead : nullptr);
    ahead.fetch(INT64_MAX);
  }

  // Returns how many rows it did, which is none if the group does not suit a sheet.
  int64_t run_sheet(Matrix<T> left, Range columns) {
    if constexpr (kHasSheets<T>) {
      if (rows_.count < kManyRows || !suits_sheets<T>(band_.depth, columns.count)) return 0;
      if (columns.count % kTileColumns<T> != 0 || left.column_stride != 1) return 0;
      Sheet sheet{rows_in_whole_bands(rows_.count), columns.begin, columns.end(), {}, next_right_.spans};
      for (int operand = 0; operand <= band_.addend_count; ++operand) {
        if (places_[operand].column_stride != 1) return 0;
        sheet.starts[operand] = places_[operand].starts;
      }
      band_.left = left;
      multiply_sheet(band_, sheet);
      next_left_ = next_right_ = {};
      return sheet.rows;
    }
    return 0;
  }

  void run_group(Matrix<T> left, Range columns) {
    for (int64_t top = run_sheet(left, columns), height; top < rows_.count; top += height) {
      height = next_band_rows(rows_.count - top);
      band_.left = left.from(top, 0);
      for (int row = 0; row < height; ++row) {
        band_.totals[row] = const_cast<T*>(places_[0].starts[top + row]) + columns.begin;
      }
      for (int addend = 0; addend < band_.addend_count; ++addend) {
        const RowPlaces<T>& places = places_[1 + addend];
        band_.addend_strides[addend] = places.column_stride;
        for (int row = 0; row < height; ++row) {
          band_.addends[addend][row] = places.starts[top + row] + columns.begin * places.column_stride;
        }
      }
      band_.ahead.clear();
      fetch_rows(top + height, columns);
      band_.ahead.add(next_left_.spans, next_left_.share);
      if (top + height > fetching_rows().begin) band_.ahead.add(next_right_.spans, next_right_.share);
      multiply_band(band_, static_cast<int>(height), 0, columns.count);
    }
  }

  // Asks for the totals and addends of the next band.
  void fetch_rows(int64_t top, Range columns) {
    const int64_t bottom = std::min(top + kTileRows, rows_.count);
    for (int operand = 0; top < bottom && operand <= band_.addend_count; ++operand) {
      const auto [starts, stride] = places_[operand];
      if (stride != 1 || starts[top] == starts[top - 1]) continue;  // A bias is in the cache already.
      for (int64_t row = top; row < bottom; ++row)
        band_.ahead.add(starts[row] + columns.begin, columns.count * sizeof(T));
      if (operand == 0 && !band_.resume) band_.ahead.written = band_.ahead.count;
    }
  }

  const Product<T>& product_;
  const int64_t item_;
  const Range rows_;
  T* const spare_;
  const int64_t spare_pitch_;
  RowPlaces<T> places_[1 + kMaxAddends];
  Band<T> band_;
  Supply next_left_, next_right_;
};

}  // namespace

size_t product_scratch_bytes(DType dtype, int64_t rows, int64_t depth, int64_t columns) {
  const auto lay_out = dtype == DType::f32 ? lay_out_scratch<float> : lay_out_scratch<double>;
  return std::max(lay_out(rows, depth, columns, true).bytes, lay_out(rows, depth, columns, false).bytes);
}

template <class T>
void multiply(const Product<T>& product, Team& team) {
  if (product.batch == 0 || product.rows == 0 || product.columns == 0) return;
  const ScratchLayout layout =
      lay_out_scratch<T>(product.rows, product.depth, product.stored ? 0 : product.columns, product.copies_left);
  const int64_t most_in_place = suits_sheets<T>(product.depth, product.columns) ? kMaxSheetRows : kMaxTaskRows;
  const int64_t most_rows = product.copies_left ? kMaxCopiedRows : most_in_place;
  const int64_t column_step = product.stored ? kStoredStep<T> : kTileColumns<T>;
  const Division division(product, most_rows, column_step, kLanes<T>, team.workers());
  const auto run = [&](const BlockWork& work, Worker worker, Progress* progress) {
    BlockTask<T>(product, layout, worker.scratch, work.item, work.rows).run(work.terms, work.columns, progress);
  };
  Range terms{0, 0};
  do {
    terms = {terms.end(), product.depth - terms.end()};
    if (terms.count > division.round_terms()) {
      terms.count = 0;
      while (terms.count < division.round_terms()) terms.count += product.chunk_at(terms.end()).depth;
    }
    for_each_block(division, terms, column_step, kLanes<T>, team, run);
  } while (terms.end() < product.depth && !team.stopped());
}

template void multiply(const Product<float>&, Team&);
template void multiply(const Product<double>&, Team&);

}  // namespace holdall::HOLDALL_ISA
