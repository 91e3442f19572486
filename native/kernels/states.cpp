// Moves the states of a batch of texts out of a pool and into it. All are dense rows of float32.
//
// state_load:  from pool[P, N] and rows[B], gives states[B, N]. A row that the pool lacks is zeros.
// state_store: from pool, rows and states, gives the pool with those in it. A row that the pool lacks is dropped.
//              Where it takes the old pool's place, nothing else is touched.
#include "kernels/dtypes.h"
#include "kernels/kernels.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kTaskBytes = 1 << 17;

// Calls move(offset in the states, offset in the pool or -1, bytes) for each piece, and for the texts in order.
template <class Move>
void for_pieces(const Call& call, Team& team, const Move& move) {
  const Operand &pool = call.inputs[0], &rows = call.inputs[1];
  const int64_t row_bytes = pool.shape[1] * sizeof(float);
  team.for_each(ceil_div(row_bytes, kTaskBytes), [&](int64_t task, Worker) {
    const int64_t start = task * kTaskBytes, bytes = std::min(kTaskBytes, row_bytes - start);
    for (int64_t text = 0; text < rows.shape[0]; ++text) {
      const int64_t row = read(typed<int64_t>(rows.data) + text * rows.strides[0]);
      move(text * row_bytes + start, 0 <= row && row < pool.shape[0] ? row * row_bytes + start : -1, bytes);
    }
  });
}

void state_load(const Call& call, Team& team) {
  std::byte *pool = call.inputs[0].data, *states = call.outputs[0].data;
  for_pieces(call, team, [&](int64_t own, int64_t pooled, int64_t bytes) {
    pooled < 0 ? std::memset(states + own, 0, bytes) : std::memcpy(states + own, pool + pooled, bytes);
  });
}

void state_store(const Call& call, Team& team) {
  const Operand &old = call.inputs[0], &states = call.inputs[2], &pool = call.outputs[0];
  if (pool.data != old.data && pool.count() > 0) std::memcpy(pool.data, old.data, pool.count() * sizeof(float));
  for_pieces(call, team, [&](int64_t own, int64_t pooled, int64_t bytes) {
    if (pooled >= 0) std::memcpy(pool.data + pooled, states.data + own, bytes);
  });
}

}  // namespace

const Kernel state_load_kernel{[](const Call&) { return size_t{0}; }, state_load};
const Kernel state_store_kernel{[](const Call&) { return size_t{0}; }, state_store};

}  // namespace holdall::HOLDALL_ISA
