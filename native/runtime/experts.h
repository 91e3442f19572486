// Products by the matrices of a stack, of which the data chooses one for each row.
//
// They gather the rows of each expert and call the usual products on them. So they are the same for every instruction
// set, and a row's bits depend on no other row. A choice that names no expert counts as a matrix of zeros.
#pragma once

#include "runtime/call.h"
#include "runtime/window_cache.h"

namespace holdall {

// inputs:  x[T, C, K], float32; the stack; chosen[T, C], int64 and dense.
// outputs: y[T, C, N], with dense rows: each row of x times the transpose of its expert's matrix [N, K].
// attrs:   backwards, which exchanges N and K in x and y, and multiplies by the matrix itself. Then four for each of
//          one or two equal bands of a matrix's rows: its encoding, the weights in a block, a block's bytes, and the
//          bytes of as many rounded activations. Floats and halves have blocks of one weight.
//
// The stack is [E, N, K] with dense rows, in float32 or as the bits of halves. Or it is uint8 [E, an expert's bytes].
extern const Kernel expert_matmul_kernel;

// The same call on a uint8 stack that is not in memory. It has a part for each band of each expert.
DiskError expert_matmul_on_demand(const Call& call, Team& team, WindowCache::Stack& stack);

// inputs:  a[T, C, N] and b[T, C, K], float32; chosen[T, C], int64 and dense.
// outputs: stack[E, N, K], with dense rows: for each expert, the sum of the outer products of the rows that chose it.
// attrs:   the period of the sum over T.
extern const Kernel expert_matmul_grad_kernel;

}  // namespace holdall
