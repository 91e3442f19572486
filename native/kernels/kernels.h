// The list of kernels. Each file in this folder is compiled once for each instruction set, into its namespace.
#pragma once

#include "runtime/call.h"

#define HOLDALL_KERNELS(X) \
  X(map)                   \
  X(reduce)                \
  X(arg_extreme)           \
  X(top_k)                 \
  X(cumsum)                \
  X(normalize)             \
  X(softmax)               \
  X(softmax_stats)         \
  X(require_finite)        \
  X(iota)                  \
  X(concat)                \
  X(embed)                 \
  X(take)                  \
  X(scatter_add)           \
  X(scatter)               \
  X(matmul)                \
  X(coded_matmul)          \
  X(integer_matmul)        \
  X(round_groups)          \
  X(quantized_matmul)      \
  X(decode_blocks)         \
  X(decoding_matmul)       \
  X(conv)                  \
  X(conv_input_grad)       \
  X(conv_weight_grad)      \
  X(pool)                  \
  X(pool_grad)             \
  X(recur)                 \
  X(recur_grad)            \
  X(delta_rule)            \
  X(delta_rule_grad)       \
  X(short_conv)            \
  X(state_load)            \
  X(state_store)           \
  X(rotate)                \
  X(attention)             \
  X(cached_attention)      \
  X(cache_store)           \
  X(attention_grad)

namespace holdall {

constexpr int64_t kPageKeys = 32;  // The positions in a page of the key-value cache.

}  // namespace holdall

#ifdef HOLDALL_ISA
namespace holdall::HOLDALL_ISA {

#define HOLDALL_DECLARE(name) extern const Kernel name##_kernel;
HOLDALL_KERNELS(HOLDALL_DECLARE)
#undef HOLDALL_DECLARE

}  // namespace holdall::HOLDALL_ISA
#endif
