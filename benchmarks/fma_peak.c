// Independent chains of multiply-adds in the widest registers that this machine has, and nothing else.
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

volatile float factor = 0.5f, sink;

// Returns how many floating-point operations it did.
double multiply_add(long iterations) {
  const Vector scale = factor - (Vector){0};
  Vector sums[CHAINS];
  for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = scale + factor * chain;
  for (long done = 0; done < iterations; ++done) {
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = sums[chain] * scale + scale;
  }
  for (int chain = 1; chain < CHAINS; ++chain) sums[0] += sums[chain];
  for (unsigned lane = 0; lane < VECTOR_BYTES / sizeof(float); ++lane) sink = sums[0][lane];
  return 2.0 * iterations * CHAINS * (VECTOR_BYTES / sizeof(float));
}
