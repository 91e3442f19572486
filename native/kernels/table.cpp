#include "kernels/kernels.h"

namespace holdall::HOLDALL_ISA {

#define HOLDALL_ADDRESS(name) &name##_kernel,
extern const Kernel* const kernel_table[];
const Kernel* const kernel_table[] = {HOLDALL_KERNELS(HOLDALL_ADDRESS)};

}  // namespace holdall::HOLDALL_ISA
