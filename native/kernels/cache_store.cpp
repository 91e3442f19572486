// inputs:  the five that cache_pages.h lists.
// outputs: the pages with the new keys and values in them. Where they take the old pages' place, nothing else is touched.
//
// A page that the table names twice ends up with the later positions.
#include "kernels/cache_pages.h"
#include "kernels/kernels.h"
#include "runtime/team.h"

namespace holdall::HOLDALL_ISA {
namespace {

constexpr int64_t kTaskElements = 512;  // Each of a key's goes to a cache line of its own.

void cache_store(const Call& call, Team& team) {
  const Cache cache(call.inputs.data());
  const Operand &keys = call.inputs[0], &old = call.inputs[2], &pages = call.outputs[0];
  if (pages.data != old.data) std::memcpy(pages.data, old.data, pages.count() * item_bytes(pages.dtype));
  if (cache.is_empty() || keys.count() == 0) return;
  const int64_t heads = keys.shape[1], task_heads = ceil_div(kTaskElements, keys.count() / heads);
  team.for_each(ceil_div(heads, task_heads), [&](int64_t task, Worker) {
    cache.with_stored([&]<class Stored>(Stored) {
      for (int64_t text = 0; text < keys.shape[0]; ++text) {
        for (int64_t own = task * task_heads; own < std::min(heads, (task + 1) * task_heads); ++own) {
          const int64_t head = text * heads + own;
          const auto [begin, end] = cache.positions(head);
          for (int64_t first = std::max<int64_t>(begin, 0) / kPageKeys * kPageKeys; first < end; first += kPageKeys) {
            for (const Cache::Part part : {Cache::kKeys, Cache::kValues}) {
              cache.put_new(reinterpret_cast<Stored*>(pages.data) + cache.offset(head, first, part), head, first, part);
            }
          }
        }
      }
    });
  });
}

}  // namespace

const Kernel cache_store_kernel{[](const Call&) { return size_t{0}; }, cache_store};

}  // namespace holdall::HOLDALL_ISA
