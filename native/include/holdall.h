/* Runs a model that `holdall export` has planned. It is C99, and needs only libholdall.so from the same folder.
 *
 * No function aborts or throws. Any thread may call any of them, but must not free what another is using. */
#ifndef HOLDALL_H
#define HOLDALL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef enum holdall_status {
  HOLDALL_OK = 0,
  HOLDALL_BAD_ARGUMENT = 1, /* A null pointer, or a wrong count or size. */
  HOLDALL_BAD_MODEL = 2,    /* The folder is missing, damaged, or not for this library or processor. */
  HOLDALL_BAD_INPUT = 3,    /* The model refuses an input's values, such as a token that it lacks. */
  HOLDALL_NO_MEMORY = 4,
  HOLDALL_DISK_ERROR = 5, /* The spill file has failed, or the weights could not be read. */
  HOLDALL_INTERNAL_ERROR = 6
} holdall_status;

typedef enum holdall_dtype {
  HOLDALL_FLOAT32,
  HOLDALL_FLOAT64,
  HOLDALL_INT8,
  HOLDALL_INT16,
  HOLDALL_INT32,
  HOLDALL_INT64,
  HOLDALL_UINT8,
  HOLDALL_UINT16,
  HOLDALL_UINT32,
  HOLDALL_UINT64,
  HOLDALL_BOOL /* One byte, which is 0 or 1. */
} holdall_dtype;

/* An input or output of a plan. Its elements are dense, in row-major order. */
typedef struct holdall_tensor {
  const char* name;
  holdall_dtype dtype;
  size_t rank;
  const int64_t* shape;
  size_t bytes;
} holdall_tensor;

/* A run at one set of shapes. All the plans of a model have the same names, in the same order. */
typedef struct holdall_plan {
  size_t input_count;
  const holdall_tensor* inputs;
  size_t output_count;
  const holdall_tensor* outputs;
  size_t arena_bytes; /* The working memory, of which each network has its own. */
  size_t peak_bytes;  /* The arena, the outputs, and the weights that are in memory. */
} holdall_plan;

/* Memory of the caller's, for one tensor. It is aligned to the size of an element. */
typedef struct holdall_input {
  const void* data;
  size_t bytes;
} holdall_input;

typedef struct holdall_output {
  void* data;
  size_t bytes;
} holdall_output;

typedef struct holdall_model holdall_model;     /* The plans and the weights. */
typedef struct holdall_network holdall_network; /* An arena and threads, to run a model in. */

/* One line on this thread's last failure. It is valid until the thread's next one. */
const char* holdall_last_error(void);

/* Opens the `model` folder of an export, checks its files and verifies its plans. On failure `*model` is null. */
holdall_status holdall_load_model(const char* folder, holdall_model** model);

/* The model's networks go on working after this. Null is ignored. */
void holdall_free_model(holdall_model* model);

size_t holdall_plan_count(const holdall_model* model);

/* The plans are in the order of the exported shapes, and last until the model is freed. Null if there is none such. */
const holdall_plan* holdall_plan_at(const holdall_model* model, size_t index);

/* Makes a network, which shares the weights with the model's others. On failure `*network` is null.
 *
 * `threads` is the most that compute, or 0 for the process's cores. There are never more than the model was exported
 * for. `spill_dir` is for a plan that keeps values on disk; null is the user's cache folder. */
holdall_status holdall_new_network(const holdall_model* model, size_t threads, const char* spill_dir,
                                   holdall_network** network);

/* Null is ignored. */
void holdall_free_network(holdall_network* network);

size_t holdall_thread_count(const holdall_network* network);

/* Runs a plan, and returns when the outputs are written. The arrays are in the plan's order, each with exactly its
 * tensor's bytes, and an output overlaps no other array. Runs of one network take turns. */
holdall_status holdall_run(holdall_network* network, size_t plan, const holdall_input* inputs, size_t input_count,
                           const holdall_output* outputs, size_t output_count);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
