/* Runs an exported model's first plan from C.
 *
 *     run_once exported/model < inputs.bin > outputs.bin
 *
 * Each stream holds its tensors' bytes, one after another. */
#include <holdall.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int condition, const char* problem) {
  if (condition) return;
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void check(holdall_status status) { require(status == HOLDALL_OK, holdall_last_error()); }

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes + 1);
  require(memory != NULL, "out of memory");
  return memory;
}

int main(int count, char** arguments) {
  require(count == 2, "usage: run_once exported/model < inputs.bin > outputs.bin");
  holdall_model* model;
  holdall_network* network;
  check(holdall_load_model(arguments[1], &model));
  check(holdall_new_network(model, 0, NULL, &network));

  const holdall_plan* plan = holdall_plan_at(model, 0);
  holdall_input* inputs = allocate(plan->input_count * sizeof *inputs);
  holdall_output* outputs = allocate(plan->output_count * sizeof *outputs);
  for (size_t index = 0; index < plan->input_count; ++index) {
    const size_t bytes = plan->inputs[index].bytes;
    void* data = allocate(bytes);
    require(fread(data, 1, bytes, stdin) == bytes, "standard input has too few bytes");
    inputs[index] = (holdall_input){data, bytes};
  }
  require(plan->input_count == 0 || getchar() == EOF, "standard input has too many bytes");
  for (size_t index = 0; index < plan->output_count; ++index) {
    outputs[index] = (holdall_output){allocate(plan->outputs[index].bytes), plan->outputs[index].bytes};
  }

  check(holdall_run(network, 0, inputs, plan->input_count, outputs, plan->output_count));
  for (size_t index = 0; index < plan->output_count; ++index) {
    fwrite(outputs[index].data, 1, outputs[index].bytes, stdout);
    free(outputs[index].data);
  }
  require(fflush(stdout) == 0 && !ferror(stdout), "cannot write to standard output");

  for (size_t index = 0; index < plan->input_count; ++index) free((void*)inputs[index].data);
  free(inputs);
  free(outputs);
  holdall_free_network(network);
  holdall_free_model(model);
  return 0;
}
