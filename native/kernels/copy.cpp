#include "kernels/copy.h"

#include <utility>

#include "kernels/dtypes.h"

namespace holdall::HOLDALL_ISA {
namespace {

// A tile of a transposed copy is about square, so that both sides use several whole cache lines in a row.
constexpr int64_t kTransposeSide = 64;
constexpr int64_t kTransposeBytes = 16384;

// Shorter rows are not worth a vector loop.
constexpr int64_t kShortRow = 8;

template <class T>
void copy_elements(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  if (columns < kTransposeSide / 2 && rows > columns) {
    std::swap(rows, columns);
    std::swap(to.row_stride, to.column_stride);
    std::swap(from.row_stride, from.column_stride);
  }
  for (int64_t row = 0; row < rows; ++row, to.data += to.row_stride, from.data += from.row_stride) {
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column) {
      std::memcpy(to.data + column * to.column_stride, from.data + column * from.column_stride, sizeof(T));
    }
  }
}

template <class T>
void fill_rows(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, to.data += to.row_stride, from.data += from.row_stride) {
    const T value = read(typed<T>(from.data));
    std::fill_n(typed<T>(to.data), columns, value);
  }
}

// Four-byte items that are adjacent along the rows of `to` and down the columns of `from`.
void transpose_words(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  typedef uint32_t Quad __attribute__((vector_size(16)));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      // The last square overlaps the one before, rather than leave a ragged edge.
      const int64_t top = std::min(row, rows - 4), left = std::min(column, columns - 4);
      const auto get = [&](int line) {
        return read(typed<Quad>(from.data + top * 4 + (left + line) * from.column_stride));
      };
      const auto put = [&](int line, Quad quad) {
        std::memcpy(to.data + (top + line) * to.row_stride + left * 4, &quad, sizeof quad);
      };
      const Quad a = get(0), b = get(1), c = get(2), d = get(3);
      put(0, low(low(a, c), low(b, d)));
      put(1, high(low(a, c), low(b, d)));
      put(2, low(high(a, c), high(b, d)));
      put(3, high(high(a, c), high(b, d)));
    }
  }
}

}  // namespace

void copy_tile(const TileAt& to, const TileAt& from, int64_t rows, int64_t columns, int64_t item) {
  const bool writes_rows = to.column_stride == item && columns >= kShortRow;
  if (writes_rows && from.column_stride == item) {
    if (to.row_stride == columns * item && from.row_stride == columns * item) columns *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to.data + row * to.row_stride, from.data + row * from.row_stride, columns * item);
    }
  } else if (writes_rows && from.column_stride == 0) {
    with_bits(item, [&]<class T>(T) { fill_rows<T>(to, from, rows, columns); });
  } else if (item == 4 && std::min(rows, columns) >= 4 && to.column_stride == 4 && from.row_stride == 4) {
    transpose_words(to, from, rows, columns);
  } else if (item == 4 && std::min(rows, columns) >= 4 && to.row_stride == 4 && from.column_stride == 4) {
    transpose_words({to.data, to.column_stride, 4}, {from.data, 4, from.row_stride}, columns, rows);
  } else {
    with_bits(item, [&]<class T>(T) { copy_elements<T>(to, from, rows, columns); });
  }
}

void prefetch_next_tile(const TileAt& tile, int64_t rows, int64_t columns) {
  const std::byte* corner = tile.data + columns * tile.column_stride;
  int64_t along = tile.column_stride, between = tile.row_stride;
  if (std::abs(along) > std::abs(between)) {
    std::swap(along, between);
    std::swap(rows, columns);
  }
  if (along <= 0 || along > kAlignment) return;
  for (int64_t line = 0; line < rows; ++line) {
    for (int64_t at = 0; at < columns * along; at += kAlignment) __builtin_prefetch(corner + line * between + at, 0, 2);
  }
}

void copy_operand(Team& team, const Operand& to, const Operand& from) {
  if (to.data == from.data) return;
  Loops<2> loops({{&to}, {&from}}, to.rank, Order::by_stride);
  if (loops.count == 0) return;
  const bool transposed = loops.choose_rows();
  const int64_t item = item_bytes(to.dtype), area = transposed ? kTransposeBytes / item : kTaskElements;
  const int64_t width = std::min(loops.columns(), transposed ? area / std::min(loops.rows(), kTransposeSide) : area);
  const Tiles<2> tiles{loops, std::min(loops.rows(), area / width), width};
  for_ranges(team, tiles.count(), loops.count / tiles.count(), [&](int64_t begin, int64_t end, Worker) {
    tiles.visit(begin, end, [&](const auto& offset, int64_t rows, int64_t columns) {
      const TileAt target{to.data + offset(0), loops.row_stride(0), loops.column_stride(0)};
      const TileAt source{from.data + offset(1), loops.row_stride(1), loops.column_stride(1)};
      if (!transposed) return copy_tile(target, source, rows, columns, item);
      // Lines a power of two apart evict one another, so each is visited once, by way of a dense buffer.
      alignas(kAlignment) std::byte buffer[kTransposeBytes];
      const TileAt staged{buffer, columns * item, item};
      if (tiles.across > 1) prefetch_next_tile(source, rows, columns);
      copy_tile(staged, source, rows, columns, item);
      if (tiles.across > 1) prefetch_next_tile(target, rows, columns);
      copy_tile(target, staged, rows, columns, item);
    });
  });
}

}  // namespace holdall::HOLDALL_ISA
