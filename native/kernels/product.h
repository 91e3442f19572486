// The driver that matmul and the convolutions share: a batch of products left[rows, depth] x right[depth, columns].
//
// A task owns a block of the output and runs over the whole depth, one chunk at a time, so tasks never wait for each
// other. The right factor is packed on the fly, a panel at a time, while the memory of the next is prefetched.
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

// Says where the factors come from and where the result goes.
template <class T>
class Product {
 public:
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool resume = false;  // The output already holds earlier blocks.
  int addend_count = 0;
  bool relu = false;

  // Depends on nothing that a piece of the call could change, except where the sum ends.
  virtual Chunk chunk_at(int64_t begin) const = 0;

  // A block of the left factor, in place or copied to `spare`, whose rows have a vector of slack.
  virtual Matrix<T> left(int64_t item, Range rows, Chunk chunk, T* spare, int64_t pitch) const = 0;

  // Packs at most kTileColumns columns of the right factor and returns their pitch, at most a vector more than that.
  virtual int64_t pack_right(int64_t item, Chunk chunk, Range columns, T* panel, Prefetcher* ahead) const = 0;

  virtual Region left_region(int64_t item, Range rows, Chunk chunk) const = 0;
  virtual Region right_region(int64_t item, Chunk chunk, Range columns) const = 0;

  // Fills `places` for the output (operand 0) or an addend (1 and 2).
  virtual void locate(int operand, int64_t item, Range rows, RowPlaces<T>& places) const = 0;

 protected:
  ~Product() = default;
};

// Copies a block of a left factor unless its rows are dense already.
template <class T>
Matrix<T> with_dense_rows(Matrix<T> block, int64_t rows, int64_t depth, T* spare, int64_t pitch) {
  if (block.column_stride == 1) return block;
  copy_matrix(spare, pitch, block, rows, depth);
  return {spare, pitch, 1};
}

size_t product_scratch_bytes(DType dtype, int64_t rows, int64_t depth);

template <class T>
void multiply(const Product<T>& product, Team& team);

template <class T>
T* elements(const Operand& operand) {
  return reinterpret_cast<T*>(operand.data);
}

}  // namespace holdall::HOLDALL_ISA
