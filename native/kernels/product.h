// The driver that matmul and the convolutions share: a batch of products left[rows, depth] x right[depth, columns].
//
// A task owns a block of the output and runs over the depth, one chunk at a time, so tasks never wait for each
// other. The right factor is packed on the fly, a group of columns at a time, while the memory of the next is
// prefetched. One that is stored in panels already is only prefetched.
#pragma once

#include <algorithm>

#include "kernels/product_tile.h"
#include "runtime/call.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {

// A little over one sum block, so that a chunk can hold 32 channels of a 3 x 3 window.
constexpr int64_t kMaxChunkDepth = 288;

struct Range {
  int64_t begin;
  int64_t count;

  int64_t end() const { return begin + count; }
};

// Terms that are packed together: a whole number of sum blocks, each but the last `block` terms long.
struct Chunk {
  int64_t begin;
  int64_t depth;
  int64_t block;

  int64_t end() const { return begin + depth; }
};

// The chunk at `begin` of a sum whose blocks restart at each multiple of `period`.
inline Chunk periodic_chunk(int64_t begin, int64_t depth, int64_t period) {
  if (period <= kSumBlock) return {begin, std::min(kSumBlock / period * period, depth - begin), period};
  return {begin, std::min({kSumBlock, period - begin % period, depth - begin}), kSumBlock};
}

// Where a block of rows lies in the output or in an addend.
template <class T>
struct RowPlaces {
  const T** starts;
  int64_t column_stride;
};

struct ProductSizes {
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool copies_left = true;
};

// Says where the factors come from and where the result goes.
template <class T>
class Product : public ProductSizes {
 public:
  bool resume = false;  // The output already holds earlier blocks.
  int addend_count = 0;
  bool relu = false;
  bool refetches_left = false;  // Rows that are used in place do not stay in the cache from one group to the next.
  T ceiling = INFINITY;
  StoredPanels<T> stored;  // If given, it is the right factor of every item, and is never packed.

  // Depends on nothing that a piece of the call could change, except where the sum ends.
  virtual Chunk chunk_at(int64_t begin) const = 0;

  // A block of the left factor, in place or, if `copies_left`, in `spare`, whose rows have a vector of slack.
  virtual Matrix<T> left(int64_t item, Range rows, Chunk chunk, T* spare, int64_t pitch) const = 0;

  // Packs some columns of the right factor. Room for one more vector for each term follows the panels.
  virtual void pack_right(int64_t item, Chunk chunk, Range columns, Panels<T> panels, Prefetcher* ahead) const = 0;

  virtual Region left_region(int64_t item, Range rows, Chunk chunk) const = 0;
  virtual Region right_region(int64_t item, Chunk chunk, Range columns) const = 0;

  // Fills `places` for the output (operand 0) or an addend (1 and 2).
  virtual void locate(int operand, int64_t item, Range rows, RowPlaces<T>& places) const = 0;

 protected:
  // Takes the strides of a left factor that is a plain matrix. Rows a multiple of a page apart crowd into a few sets
  // of the caches, so they too are copied if they will be read several times. The wide groups of 64-byte vectors read
  // them so seldom that fetching them again costs less.
  void choose_left(int64_t row_stride, int64_t column_stride) {
    const bool crowded = row_stride * sizeof(T) % 4096 == 0;
    refetches_left = crowded && kVectorBytes == 64;
    copies_left = column_stride != 1 || (crowded && !refetches_left && columns > 256);
  }

  Matrix<T> as_chosen(Matrix<T> block, int64_t rows, int64_t depth, T* spare, int64_t pitch) const {
    if (!copies_left) return block;
    copy_matrix(spare, pitch, block, rows, depth);
    return {spare, pitch, 1};
  }

  ~Product() = default;
};

// Calls body(columns, panel) for each panel in turn.
template <class T, class Body>
HOLDALL_INLINE void for_each_panel(Range columns, Panels<T> panels, const Body& body) {
  for (int64_t done = 0; done < columns.count; done += kTileColumns<T>) {
    body(Range{columns.begin + done, std::min<int64_t>(kTileColumns<T>, columns.count - done)}, panels.at(0, done));
  }
}

size_t product_scratch_bytes(DType dtype, int64_t rows, int64_t depth, int64_t columns);

template <class T>
void multiply(const Product<T>& product, Team& team);

template <class T>
T* elements(const Operand& operand) {
  return reinterpret_cast<T*>(operand.data);
}

}  // namespace holdall::HOLDALL_ISA
