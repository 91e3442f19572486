// Copies between any two layouts. A source with zero strides fills.
#pragma once

#include "kernels/loops.h"

namespace holdall::HOLDALL_ISA {

// The corner of a two-dimensional tile, and its strides in bytes.
struct TileAt {
  std::byte* data;
  int64_t row_stride, column_stride;
};

void copy_tile(const TileAt& to, const TileAt& from, int64_t rows, int64_t columns, int64_t item);

// Asks for the tile to the right of this one. The hardware does not foresee a walk across many short lines.
void prefetch_next_tile(const TileAt& tile, int64_t rows, int64_t columns);

// The operands have one shape and one item size. Nothing is done if they are the same memory.
void copy_operand(Team& team, const Operand& to, const Operand& from);

}  // namespace holdall::HOLDALL_ISA
