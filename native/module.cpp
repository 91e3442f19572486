#include "bindings.h"

NB_MODULE(_native, module) {
  holdall::bind_kernels(module);
  if (holdall::bind_programs) holdall::bind_programs(module);
  if (holdall::bind_packer) holdall::bind_packer(module);
}
