#include "runtime/rows.h"

#include <cstring>

#include "runtime/team.h"

namespace holdall {
namespace {

int64_t index_at(const Operand& indices, int64_t element) {
  const auto read = [&](auto index) -> int64_t {
    std::memcpy(&index, indices.data + element * sizeof index, sizeof index);
    return index;
  };
  return indices.dtype == DType::i32 ? read(int32_t{}) : read(int64_t{});
}

// Calls copy(target, offset in the table, bytes) for each index, and returns the first error that it gives.
int for_rows(const Call& call, Team& team, const auto& copy) {
  const Operand &table = call.inputs[0], &indices = call.inputs[1], &result = call.outputs[0];
  const int64_t rows = table.shape[0], item = item_bytes(table.dtype), bytes = table.shape[1] * item;
  for (int64_t position = 0, count = indices.count(); position < count && !team.should_stop({}); ++position) {
    int64_t source = 0, target = 0;
    for (int64_t axis = indices.rank - 1, rest = position; axis >= 0; rest /= indices.shape[axis--]) {
      source += rest % indices.shape[axis] * indices.strides[axis];
      target += rest % indices.shape[axis] * result.strides[axis];
    }
    const int64_t index = index_at(indices, source);
    if (index < -rows || index >= rows) {
      team.fail({FaultKind::index_out_of_range, index, rows});
    } else if (const int error = copy(result.data + target * item, (index < 0 ? index + rows : index) * bytes, bytes)) {
      return error;
    }
  }
  return 0;
}

void copy_rows(const Call& call, Team& team) {
  for_rows(call, team, [&](std::byte* target, int64_t start, int64_t bytes) {
    std::memcpy(target, call.inputs[0].data + start, bytes);
    return 0;
  });
}

}  // namespace

const Kernel read_rows_kernel{[](const Call&) { return size_t{0}; }, copy_rows};

DiskError read_rows(const Call& call, Team& team, int descriptor, int64_t offset) {
  const auto read = [&](std::byte* target, int64_t start, int64_t bytes) {
    return move_bytes(false, descriptor, offset + start, target, bytes, bytes);
  };
  return {for_rows(call, team, read), descriptor};
}

}  // namespace holdall
