// Looking up rows of a table that stays in its file. Only those rows are read, straight into the result.
#pragma once

#include "runtime/call.h"
#include "runtime/disk.h"

namespace holdall {

// inputs:  table[rows, width], dense; int32 or int64 indices, of which negative ones count from the end.
// outputs: the rows, with the indices' shape and a last axis that is dense.
//
// A kernel has no files, so for a table that lies in one the step loop calls `read_rows` instead.
extern const Kernel read_rows_kernel;

// The same call, on a table that starts at this offset of a file.
DiskError read_rows(const Call& call, Team& team, int descriptor, int64_t offset);

}  // namespace holdall
