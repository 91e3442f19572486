// Reading and adding to the rows of a table that an array of indices names.
#include <functional>

#include "kernels/blocks.h"
#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {
namespace {

// Every owner of rows reads every index, which pays only if a row has at least this many elements.
constexpr int64_t kSharedRowElements = 16;

// Scattering returns to the team after about this many elements, so that the run can be stopped.
constexpr int64_t kRoundElements = 128 * kTaskElements;

constexpr int64_t kBatchIndices = 512, kLongestRunBytes = 1024;

constexpr int64_t kOutside = -1;

// Which rows of the whole table a call has.
struct Strip {
  int64_t total_rows, first_row, rows;
  DType index_type;

  // Counted from the start of the strip, or kOutside if it lies outside. Fails the run if the index is out of range.
  HOLDALL_INLINE int64_t row_number(const std::byte* data, Team& team) const {
    const int64_t index = index_type == DType::i32 ? read(typed<int32_t>(data)) : read(typed<int64_t>(data));
    if (index < -total_rows || index >= total_rows) [[unlikely]] {
      team.fail({FaultKind::index_out_of_range, index, total_rows});
      return kOutside;
    }
    const int64_t number = (index < 0 ? index + total_rows : index) - first_row;
    return number >= 0 && number < rows ? number : kOutside;
  }
};

// The indices, beside the array that has one row for each of them, and the table whose rows they name.
struct Indexed {
  const Call& call;
  const Operand &table, &listed, &indices = call.inputs[1];
  const Strip strip{call.attrs[0], table.shape[0] == 0 ? 0 : read(typed<int32_t>(call.inputs.back().data)),
                    table.shape[0], indices.dtype};
  const Loops<2> positions{{{&indices}, {&listed}}, indices.rank, Order::row_major};
  const Loops<2> row{{{&listed, indices.rank}, {&table, 1}}, table.rank - 1, Order::by_stride};
  const int64_t item = item_bytes(table.dtype);

  int64_t row_number(const Cursor<2>& at, Team& team) const { return strip.row_number(indices.data + at[0], team); }

  std::byte* table_row(int64_t number) const { return table.data + number * table.strides[0] * item; }

  // Calls body(listed, table's) with the starts of the rows at some positions. The inner loop reads only locals,
  // which the body's stores cannot change.
  template <class Body>
  HOLDALL_INLINE void for_elements(int64_t begin, int64_t end, Team& team, const Body& body) const {
    const Strip own = strip;
    std::byte* const rows = table.data;
    const int64_t row_step = table.strides[0] * item;
    const int64_t index_step = positions.column_stride(0), listed_step = positions.column_stride(1);
    for (Cursor at(positions, begin); begin < end;) {
      const int64_t count = std::min(at.run(), end - begin);
      std::byte *index = indices.data + at[0], *element = listed.data + at[1];
      for (int64_t done = 0; done < count; ++done, index += index_step, element += listed_step) {
        const int64_t number = own.row_number(index, team);
        if (number != kOutside) body(element, rows + number * row_step);
      }
      at.advance(count);
      begin += count;
    }
  }

  // Calls body(listed tile, table tile) for each plane of one row.
  template <class Body>
  HOLDALL_INLINE void for_planes(const Cursor<2>& at, int64_t number, const Body& body) const {
    Cursor plane(row, 0, 2);
    for (int64_t done = 0; done < row.count; done += row.rows() * row.columns(), plane.advance()) {
      body(TileAt{listed.data + at[1] + plane[0], row.row_stride(0), row.column_stride(0)},
           TileAt{table_row(number) + plane[1], row.row_stride(1), row.column_stride(1)});
    }
  }
};

Operand row_of(const Operand& array, int leading_axes, std::byte* data) {
  Operand row{.data = data, .dtype = array.dtype, .rank = array.rank - leading_axes, .shape = {}, .strides = {}};
  std::copy_n(array.shape + leading_axes, row.rank, row.shape);
  std::copy_n(array.strides + leading_axes, row.rank, row.strides);
  return row;
}

void take_long_rows(const Indexed& indexed, Team& team) {
  Cursor at(indexed.positions, 0);
  for (int64_t done = 0; done < indexed.positions.count && !team.stopped(); ++done, at.advance()) {
    const int64_t number = indexed.row_number(at, team);
    if (number == kOutside) continue;
    copy_operand(team, row_of(indexed.listed, indexed.indices.rank, indexed.listed.data + at[1]),
                 row_of(indexed.table, 1, indexed.table_row(number)));
  }
}

template <class T>
void take_elements(const Indexed& indexed, Team& team) {
  for_ranges(team, indexed.positions.count, 1, [&](int64_t begin, int64_t end, Worker) {
    indexed.for_elements(begin, end, team, [](std::byte* to, std::byte* from) { std::memcpy(to, from, sizeof(T)); });
  });
}

// Where the positions lie inside some axes of a row, with only a run of adjacent bytes inside them. A task checks a
// batch of indices once, and then serves it for many runs, so that both sides are walked in the order of their memory.
template <class Bytes>
void take_runs(const Indexed& indexed, Team& team, Bytes bytes) {
  const int64_t positions = indexed.positions.count, elements = bytes / indexed.item,
                runs = indexed.row.count / elements;
  const int64_t batches = ceil_div(positions, kBatchIndices);
  const int64_t task_runs = ceil_div(kTaskElements, std::min(positions, kBatchIndices) * elements);
  team.for_each(batches * ceil_div(runs, task_runs), [&](int64_t task, Worker) {
    const int64_t begin = task % batches * kBatchIndices, first = task / batches * task_runs;
    struct {
      std::byte *to, *from;
    } moves[kBatchIndices];
    int64_t count = 0;
    indexed.for_elements(begin, std::min(begin + kBatchIndices, positions), team,
                         [&](std::byte* to, std::byte* from) { moves[count++] = {to, from}; });
    Cursor run(indexed.row, first, elements > 1);
    for (int64_t left = std::min(task_runs, runs - first); left > 0; --left, run.advance()) {
      const int64_t to = run[0], from = run[1];
#pragma GCC unroll 4
      for (int64_t at = 0; at < count; ++at) std::memcpy(moves[at].to + to, moves[at].from + from, bytes);
    }
  });
}

void run_take(const Call& call, Team& team) {
  const Indexed indexed{call, call.inputs[0], call.outputs[0]};
  const Loops<2>& row = indexed.row;
  if (indexed.positions.count > 1 && row.count > 1) {
    const int64_t item = indexed.item, step = indexed.positions.column_stride(1);
    if (step == item) {
      return with_bits(item,
                       [&]<class T>(T) { take_runs(indexed, team, std::integral_constant<int64_t, sizeof(T)>{}); });
    }
    const bool adjacent = row.column_stride(0) == item && row.column_stride(1) == item && step == row.columns() * item;
    if (adjacent && row.rows() > 1 && step <= kLongestRunBytes) return take_runs(indexed, team, step);
  }
  if (row.count >= 4 * kTaskElements) return take_long_rows(indexed, team);
  if (row.count == 1) return with_bits(indexed.item, [&]<class T>(T) { take_elements<T>(indexed, team); });
  for_positions(team, indexed.positions, row.count, [&](const Cursor<2>& at) {
    const int64_t number = indexed.row_number(at, team);
    if (number == kOutside) return;
    indexed.for_planes(at, number, [&](const TileAt& to, const TileAt& from) {
      copy_tile(to, from, row.rows(), row.columns(), indexed.item);
    });
  });
}

template <class T>
void add_tile(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  const bool dense = to.column_stride == sizeof(T) && from.column_stride == sizeof(T);
  for (int64_t row = 0; row < rows; ++row, to.data += to.row_stride, from.data += from.row_stride) {
    int64_t at = 0;
    for (; dense && at + kLanes<T> <= columns; at += kLanes<T>) {
      store(typed<T>(to.data) + at, load(typed<T>(to.data) + at) + load(typed<T>(from.data) + at));
    }
    for (; at < columns; ++at) {
      *typed<T>(to.data + at * to.column_stride) += read(typed<T>(from.data + at * from.column_stride));
    }
  }
}

template <class T, class Combine>
void combine_tile(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, to.data += to.row_stride, from.data += from.row_stride) {
    for (int64_t at = 0; at < columns; ++at) {
      T& entry = *typed<T>(to.data + at * to.column_stride);
      entry = Combine{}(entry, read(typed<T>(from.data + at * from.column_stride)));
    }
  }
}

template <class T>
void replace_tile(TileAt to, TileAt from, int64_t rows, int64_t columns) {
  copy_tile(to, from, rows, columns, sizeof(T));
}

using UpdateTile = void (*)(TileAt to, TileAt from, int64_t rows, int64_t columns);
enum class Update : int64_t { replace, multiply, maximum, minimum };

template <class T>
UpdateTile update_tile(Update update) {
  if (update == Update::replace) return replace_tile<T>;
  if (update == Update::multiply) return combine_tile<T, std::multiplies<T>>;
  return update == Update::maximum ? combine_tile<T, Max> : combine_tile<T, Min>;
}

using UpdateElements = void (*)(const Indexed& indexed, int64_t begin, int64_t end, Team& team);

template <class T>
void add_elements(const Indexed& indexed, int64_t begin, int64_t end, Team& team) {
  indexed.for_elements(begin, end, team, [](std::byte* from, std::byte* to) { *typed<T>(to) += read(typed<T>(from)); });
}

// `elements`, if given, does the same as `update` on rows of one element, only faster.
void scatter(const Call& call, Team& team, UpdateTile update, UpdateElements elements = nullptr) {
  const Indexed indexed{call, call.outputs[0], call.inputs[2]};
  const Loops<2>& row = indexed.row;
  if (call.first) copy_operand(team, call.outputs[0], call.inputs[0]);
  const int64_t round = ceil_div(kRoundElements, row.count + kSharedRowElements);
  for (int64_t begin = 0; begin < indexed.positions.count && !team.stopped(); begin += round) {
    const int64_t count = std::min(round, indexed.positions.count - begin);
    const bool shared = row.count >= kSharedRowElements && count * row.count >= 2 * kTaskElements;
    const int64_t owners = shared ? team.workers() : 1;
    team.for_each(owners, [&](int64_t owner, Worker) {
      if (elements != nullptr && row.count == 1) return elements(indexed, begin, begin + count, team);
      Cursor at(indexed.positions, begin);
      for (int64_t done = 0; done < count; ++done, at.advance()) {
        const int64_t number = indexed.row_number(at, team);
        if (number == kOutside || (shared && number % owners != owner)) continue;
        indexed.for_planes(at, number,
                           [&](const TileAt& from, const TileAt& to) { update(to, from, row.rows(), row.columns()); });
      }
    });
  }
}

void run_scatter_add(const Call& call, Team& team) {
  with_wrapping(call.outputs[0].dtype, [&]<class T>(T) { scatter(call, team, add_tile<T>, add_elements<T>); });
}

void run_scatter(const Call& call, Team& team) {
  const Update update = Update(call.attrs[1]);
  scatter(call, team, with_number(call.outputs[0].dtype, [update]<class T>(T) { return update_tile<T>(update); }));
}

}  // namespace

// table[n, rest...], int32 or int64 indices[positions...], int32 rows[n] -> y[positions..., rest...].
// attrs: total rows. An index lies in [-total, total), or the run fails. The table is a strip of consecutive rows, of
// which rows[0] numbers the first. Only the positions whose index lies in the strip are written.
const Kernel take_kernel{no_scratch, run_take};

// base[n, rest...], indices[positions...], updates[positions..., rest...], rows[n] -> y[n, rest...]. y may be base.
// One thread owns each row of y, and adds its updates one at a time in row-major order. Indices, rows and attrs are as
// in take, and updates outside the strip are skipped. It resumes over pieces of the updates.
const Kernel scatter_add_kernel{no_scratch, run_scatter_add};

// As scatter_add, with another way to take in an update. attrs: total rows, and the Update.
const Kernel scatter_kernel{no_scratch, run_scatter};

}  // namespace holdall::HOLDALL_ISA
