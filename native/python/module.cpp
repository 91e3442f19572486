#include "python/bindings.h"

NB_MODULE(_native, module) {
  holdall::bind_kernels(module);
  holdall::bind_eager(module);
  holdall::bind_exchange(module);
  holdall::bind_memory(module);
  holdall::bind_packer(module);
  holdall::bind_programs(module);
  holdall::bind_quantizer(module);
}
