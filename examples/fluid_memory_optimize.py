"""After `memory_optimize`, Paddle Fluid returned zeros for the first absolute value, whose buffer it had reused."""

import numpy as np

import holdall.fluid as fluid

a = fluid.layers.data("a", [1, 2, 2], dtype="float32")
b = fluid.layers.data("b", [1, 2, 2], dtype="float32")
abs_a = fluid.layers.abs(a)
abs_b = fluid.layers.abs(b)
cost = fluid.layers.square_error_cost(abs_a, abs_b)

exe = fluid.Executor(fluid.CPUPlace())
exe.run(fluid.default_startup_program())
main = fluid.default_main_program()
numbers = np.array([1, 2, 3, 4], "float32").reshape(1, 2, 2)

before = exe.run(main, feed={"a": numbers, "b": numbers}, fetch_list=[cost, abs_a, abs_b])
print([each.tolist() for each in before])

fluid.transpiler.memory_optimize(main, print_log=True)

after = exe.run(main, feed={"a": numbers, "b": numbers}, fetch_list=[cost, abs_a, abs_b])
print([each.tolist() for each in after])
