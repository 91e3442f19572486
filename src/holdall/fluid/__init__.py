"""Paddle Fluid's static graphs, on Holdall's planner and runtime: `import holdall.fluid as fluid`."""

from holdall.fluid import (
    backward,
    clip,
    core,
    executor,
    framework,
    initializer,
    io,
    layers,
    nets,
    optimizer,
    regularizer,
    transpiler,
    unique_name,
)
from holdall.fluid.backward import gradients
from holdall.fluid.core import is_compiled_with_cuda
from holdall.fluid.data_feeder import DataFeeder
from holdall.fluid.executor import Executor
from holdall.fluid.framework import (
    Block,
    Program,
    default_main_program,
    default_startup_program,
    name_scope,
    program_guard,
)
from holdall.fluid.layers.nn import appending_embedding as embedding
from holdall.fluid.layers.tensor import checked_data as data
from holdall.fluid.lod import create_lod_tensor, create_random_int_lodtensor
from holdall.fluid.param_attr import ParamAttr
from holdall.fluid.scope import CPUPlace, LoDTensor, Scope, global_scope, scope_guard
from holdall.fluid.transpiler import memory_optimize, release_memory
from holdall.fluid.variable import Parameter, Variable

__all__ = [
    "Block",
    "CPUPlace",
    "DataFeeder",
    "Executor",
    "LoDTensor",
    "ParamAttr",
    "Parameter",
    "Program",
    "Scope",
    "Variable",
    "backward",
    "clip",
    "core",
    "create_lod_tensor",
    "create_random_int_lodtensor",
    "data",
    "default_main_program",
    "default_startup_program",
    "embedding",
    "executor",
    "framework",
    "global_scope",
    "gradients",
    "initializer",
    "io",
    "is_compiled_with_cuda",
    "layers",
    "memory_optimize",
    "name_scope",
    "nets",
    "optimizer",
    "program_guard",
    "regularizer",
    "release_memory",
    "scope_guard",
    "transpiler",
    "unique_name",
]
