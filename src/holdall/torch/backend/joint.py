"""A region's forward and backward passes as one graph, and that graph at given sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from holdall.base.errors import InputError
from holdall.eager.nests import leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.count * int(self.dtype.itemsize)

    @property
    def spanned_bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.count else 0

    @property
    def is_contiguous(self) -> bool:
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        return all(size == 1 or stride == math.prod(self.shape[axis + 1 :]) for axis, (size, stride) in axes)

    def zeros(self) -> torch.Tensor:
        memory = torch.zeros(self.spanned_bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides)


def layouts_of(node: fx.Node) -> list[TensorLayout]:
    """The layout of each tensor in the value of a node of a sized graph."""
    layouts: list[TensorLayout] = node.meta["layouts"]
    return layouts


def is_view(node: fx.Node) -> bool:
    """Whether a node's value takes no memory of its own."""
    return bool(node.meta.get("is_view"))


def _traced_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [each for each in leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    return {StorageWeakRef(each.untyped_storage()) for each in _traced_tensors(node) if each.layout == torch.strided}


def _inner_nodes(constant: Any) -> list[fx.Node]:
    """The kernels in the body of a higher-order operator, such as a branch of `torch.cond`."""
    bodies = constant.modules() if isinstance(constant, fx.GraphModule) else ()
    return [node for body in bodies for node in body.graph.nodes if node.op == "call_function" and not _aliases(node)]


def _aliases(node: fx.Node) -> bool:
    own = _storages(node)
    return bool(own) and own <= set().union(*map(_storages, node.all_input_nodes))


@dataclass
class SizedGraph:
    """A joint graph with a number for every size. `gradients` has an entry for each input."""

    graph: fx.Graph
    inputs: list[fx.Node]
    tangents: list[fx.Node]
    output_count: int

    @property
    def outputs(self) -> list[Any]:
        return self._results[: self.output_count]

    @property
    def gradients(self) -> list[Any]:
        return self._results[self.output_count :]

    @property
    def _results(self) -> list[Any]:
        return leaves(self.graph.output_node().args)


class Joint:
    """A region's two passes as PyTorch traced them: functional, in ATen operators, and perhaps with symbolic sizes."""

    def __init__(self, module: fx.GraphModule, output_count: int | None = None) -> None:
        self._module = module
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.tangents = [node for node in placeholders if output_count is not None and "tangents" in node.name]
        self.inputs = placeholders[: len(placeholders) - len(self.tangents)]
        self.results = leaves(module.graph.output_node().args)
        self.output_count = len(self.results) if output_count is None else output_count

        # PyTorch writes an input's new value into it after the forward pass.
        changed = [getattr(each, "mutated_input", None) for each in module.graph.output_node().meta.get("desc", ())]
        changed = [each for each in changed if each is not None]
        self.changed_inputs = [index for index, node in enumerate(self.inputs) if node.meta.get("desc") in changed]

        devices = (each.device for node in module.graph.nodes for each in _traced_tensors(node))
        self.device: torch.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        self._symbolic = [
            index
            for index, node in enumerate(self.inputs)
            if any(isinstance(each, SYMBOLIC) for each in _numbers(node.meta.get("val")))
        ]
        self._views = set(filter(_aliases, module.graph.nodes))

    def returns_its_loss(self) -> bool:
        """Whether the first output that is an array leads to one that is a scalar."""
        outputs = [each for each in self.results[len(self.changed_inputs) : self.output_count] if _is_real(each)]
        sources = {each for each in outputs if not each.meta["val"].ndim}
        for node in reversed(self._module.graph.nodes):
            sources.update(node.all_input_nodes if node in sources else ())
        first = next((_storages(each) for each in outputs if each.meta["val"].ndim), set())
        return first <= set().union(*map(_storages, sources))

    def signature(self, inputs: Sequence[Any]) -> Hashable:
        """A key that is equal for the calls that share one sized graph."""
        return tuple(_numbers(inputs[index]) for index in self._symbolic)

    def sized(self, inputs: Sequence[Any]) -> SizedGraph:
        sizes = _Sizes()
        for index in self._symbolic:
            sizes.bind(_numbers(self.inputs[index].meta["val"]), _numbers(inputs[index]))
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {}
        for node in self._module.graph.nodes:
            traced = node.meta.get("val")
            if node.op == "call_function" and isinstance(traced, SYMBOLIC) and sizes.knows(traced):
                copies[node] = sizes.number(traced)
                continue
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"is_view": node in self._views, "layouts": [], "is_tuple": isinstance(traced, list | tuple)}
            if node.op == "get_attr":
                copy.meta["constant"] = attrgetter(node.target)(self._module)
            if node.op != "output":  # A body counts as all that it makes, so its operator gets that much room.
                makers = [node, *_inner_nodes(copy.meta.get("constant"))]
                copy.meta["layouts"] = [sizes.layout(x, each) for x in makers for each in _traced_tensors(x)]
        return SizedGraph(
            graph, [copies[x] for x in self.inputs], [copies[x] for x in self.tangents], self.output_count
        )


def _is_real(result: Any) -> bool:
    value = result.meta.get("val") if isinstance(result, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _numbers(value: Any) -> tuple[Any, ...]:
    return (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)


class _Sizes:
    """The values of PyTorch's symbolic expressions, found without adding a guard."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def bind(self, traced: Sequence[Any], actual: Sequence[Any]) -> None:
        pairs = zip(traced, actual, strict=True)
        self._known.update((each.node.expr, number) for each, number in pairs if isinstance(each, SYMBOLIC))

    def _value(self, traced: Any) -> Any:
        expression = traced.node.expr
        if expression not in self._known:
            self._known[expression] = expression.xreplace(self._known)
        return self._known[expression]

    def knows(self, traced: Any) -> bool:
        return not isinstance(traced, SYMBOLIC) or not getattr(self._value(traced), "free_symbols", ())

    def number(self, traced: Any) -> Any:
        return traced.node.pytype(self._value(traced)) if isinstance(traced, SYMBOLIC) else traced

    def layout(self, node: fx.Node, traced: torch.Tensor) -> TensorLayout:
        if traced.layout != torch.strided:
            raise InputError(
                f"{node.target} makes a sparse tensor, which cannot be planned; give an Embedding sparse=False, "
                "or put that call in a function under @torch.compiler.disable"
            )
        if not all(map(self.knows, _numbers(traced))):
            raise InputError(
                f"the size of what {node.target} returns depends on data, so it cannot be planned; "
                "compile without fullgraph=True, or put that call in a function under @torch.compiler.disable"
            )
        shape, strides = (tuple(map(self.number, each)) for each in (traced.shape, traced.stride()))
        return TensorLayout(shape, strides, traced.dtype, traced.device)
