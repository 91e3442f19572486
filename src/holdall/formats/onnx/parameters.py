"""Which initializers of a file made for inference are parameters, which are one parameter, and which are several."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from holdall.formats.onnx.buffers import Buffers
from holdall.formats.onnx.file import OnnxFile
from holdall.formats.onnx.schema import DTYPES, MAX_NESTING, as_dict, pb, subgraphs
from holdall.io.payloads import Payload, diagonal_sample, elements, is_filled_with
from holdall.ir.weights import Weight

TRAINABLE_KEY = "holdall.trainable"  # On an initializer that Holdall wrote: "true" or "false", and nothing to guess.
KIND_KEY = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_TABLE_NAME = re.compile(r"(wte|emb\w*|shared|head|decoder|output\w*|proj_out)\.weight$")
_CONSTANT_NAME = re.compile(r"/Constant(_\d+)?_output_0")  # An optimiser made an initializer of such a node.
_LATER_CALL = re.compile(r"(.+)_\d+")  # How the legacy exporter names a module when it is called again.
_MOST_COMPARED = 16  # Of the matrices that look alike, so that a file cannot have every pair compared.
_MASKED = -100  # An additive mask holds zeros and one number that is this low or lower.
_FILL = -1e4  # A number this low needs no zeros beside it to be known for a mask's.

# How many leading inputs pass a gradient on, for the operators where not all do.
_LEARNED_INPUTS = {
    **dict.fromkeys(("Sin", "Cos", "Shape", "Size", "Range", "OneHot", "Not", "ArgMax", "ArgMin", "IsNaN", "IsInf"), 0),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Floor", "Ceil", "Round", "Sign"), 0),
    **dict.fromkeys(("Resize", "Pad", "Clip", "Dropout", "CastLike", "RotaryEmbedding"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "MatMulNBits"), 1),
    **dict.fromkeys(("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 0),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM"), 0),
    **dict.fromkeys(("Upsample", "RoiAlign", "STFT", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"), 1),
    **dict.fromkeys(("Bernoulli", "Multinomial", "RandomNormalLike", "RandomUniformLike", "MelWeightMatrix"), 0),
    **dict.fromkeys(("BitCast", "GatherBlockQuantized", "QAttention", "QEmbedLayerNormalization", "QGemm"), 0),
    "BatchNormalization": 3,
    "GroupQueryAttention": 5,
}


@dataclass(frozen=True)
class Trained:
    """The parameter that an initializer holds, perhaps transposed. `owner` is the initializer that it is read from."""

    parameter: str
    owner: str
    transposed: bool = False


class Initializers(NamedTuple):
    """What became of a file's initializers.

    Attributes:
        trained: Those that train, by name.
        copies: For each that was added to take a merged weight apart, the one that the file has.
        buffers: Those that a gradient reaches, but that were judged to be no parameters.
    """

    trained: dict[str, Trained]
    copies: dict[str, str]
    buffers: set[str]


class _Reach:
    """Follows gradients back from a graph's outputs."""

    def __init__(self, model: pb.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._learned: dict[tuple[str, str, str], list[int]] = {}
        self._depth = 0
        quantizers = (node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear")
        self._dynamic_scales = {name for node in quantizers for name in node.output[1:2]}

    def positions(self, node: pb.NodeProto) -> Sequence[int]:
        """Which of a node's inputs get a gradient."""
        key = node.domain, node.op_type, node.overload
        if key in self._functions:
            if key not in self._learned:
                self._learned[key], function = [], self._functions[key]
                self._depth += 1
                reached = self.values(function.node, function.output) if self._depth <= MAX_NESTING else set()
                self._depth -= 1
                self._learned[key] = [index for index, name in enumerate(function.input) if name in reached]
            return [index for index in self._learned[key] if index < len(node.input)]
        if node.op_type == "Cast" and not any(_is_float(each.i) for each in node.attribute if each.name == "to"):
            return []
        if not self._dynamic_scales.isdisjoint(node.input):  # What multiplies one is a weight's scale.
            return []
        if node.op_type.startswith("QLinear"):
            return []
        return range(len(node.input))[: _LEARNED_INPUTS.get(node.op_type)]

    def values(self, nodes: Sequence[pb.NodeProto], outputs: Iterable[str]) -> set[str]:
        reached = set(outputs)
        for node in reversed(nodes):
            if not reached.isdisjoint(node.output):
                reached.update(node.input[index] for index in self.positions(node))
                for graph in subgraphs(node.attribute):
                    reached |= self.values(graph.node, (output.name for output in graph.output))
        return reached


def _is_float(code: int) -> bool:
    return code in DTYPES and DTYPES[code].kind == "f"


def _module_parameters(graph: pb.GraphProto) -> set[str]:
    signature = str(as_dict(graph.metadata_props).get(_SIGNATURE_KEY, ""))
    return set(re.findall(r": PARAMETER target='([^']+)'", signature))


def _exporter_verdicts(graph: pb.GraphProto) -> tuple[dict[str, bool], dict[str, str]]:
    """What PyTorch's exporter recorded: which values are parameters, and their names in the module."""
    has_signature, module_parameters = as_dict(graph.metadata_props).get(_SIGNATURE_KEY), _module_parameters(graph)
    verdicts, names = {}, {}
    for value in graph.value_info:
        notes = as_dict(value.metadata_props)
        if KIND_KEY in notes:
            verdicts[value.name] = notes[KIND_KEY] == "PARAMETER"
            names[value.name] = value.name
        elif _FOLDED_KEY in notes and has_signature:
            sources = module_parameters.intersection(re.findall(r"'([^']+)'", str(notes[_FOLDED_KEY])))
            verdicts[value.name] = bool(sources)
            if len(sources) == 1:
                names[value.name] = sources.pop()
    return verdicts, names


class _Parameters:
    """The initializers that may train, as `find_parameters` splits, sets aside and ties them."""

    def __init__(self, file: OnnxFile, model: pb.ModelProto) -> None:
        self.graph, self.reach = model.graph, _Reach(model)
        self.reached = self._reached()
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        self.taken = {*self.tensors, *(name for node in self.graph.node for name in node.output)}
        self.taken.update(value.name for value in self.graph.input)
        verdicts, self.module_names = _exporter_verdicts(self.graph)
        self.weights: dict[str, Weight] = {}
        self.settled: set[str] = set()  # Those that are neither to be split nor tied.
        self.separated: set[str] = set()
        self.copies: dict[str, str] = {}
        self.buffers: set[str] = set()
        self._recorded = verdicts.keys()
        for name, tensor in self.tensors.items():
            if not _is_float(tensor.data_type):
                continue
            weight, mark = file.weight(tensor), as_dict(tensor.metadata_props).get(TRAINABLE_KEY)
            if mark is not None:
                self.settled.add(name)
                trained = mark == "true"
            else:
                trained = name in self.reached and (
                    verdicts[name] if name in verdicts else _looks_learned(name, weight)
                )
            if trained and weight.nbytes:
                self.weights[name] = weight

    def _reached(self) -> set[str]:
        return self.reach.values(self.graph.node, (output.name for output in self.graph.output))

    def _add_copy(self, original: str, name: str) -> None:
        tensor = self.graph.initializer.add()
        tensor.CopyFrom(self.tensors[original])
        tensor.name = name
        self.tensors[name], self.weights[name] = tensor, self.weights[original]
        self.taken.add(name)
        self.copies[name] = self.copies.get(original, original)
        self.separated.update((original, name))

    def split_identities(self) -> None:
        """Parts the equal weights that the legacy exporter stores once, and names with Identity nodes.

        It does that too for what it folded anew at each call of one module, and those stay one weight.
        """
        readers = (node for node in reversed(self.graph.node) if node.op_type != "Identity")
        module_of = {name: str(node.name).rpartition("/")[0] for node in readers for name in node.input}
        owners = {(name, module_of.get(name)): name for name in self.weights}
        kept, dropped = {"", *(output.name for output in self.graph.output)}, []
        for index, node in enumerate(self.graph.node):
            if node.op_type == "Identity" and len(node.input) == len(node.output) == 1:
                (source,), (name,) = node.input, node.output
                if source in self.weights and source not in self.settled and name not in kept:
                    module = module_of.get(name, "")
                    again = _LATER_CALL.fullmatch(module) if str(name).startswith("onnx::") else None
                    if again and (source, again[1]) in owners:
                        node.input[0] = owners[source, again[1]]
                        continue
                    owners[source, module] = name
                    self._add_copy(source, name)
                    dropped.append(index)
        for index in reversed(dropped):
            del self.graph.node[index]

    def set_buffers_aside(self, buffers: Buffers) -> None:
        """Marks the buffers, so that they stay among the model's weights and a saved file says what they are."""
        for name in [x for x in self.weights if x not in self.settled and x not in self._recorded]:
            if buffers.has(name, self.weights[name]):
                self.tensors[name].metadata_props.add(key=TRAINABLE_KEY, value="false")
                self.buffers.add(name)
                self.separated.discard(name)
                del self.weights[name]

    def split_fresh(self) -> None:
        """Gives each use of a weight of all 0 or all 1 its own copy, since such weights arrive merged."""
        uses = defaultdict(list)
        for node in self.graph.node:
            for index, name in enumerate(node.input if node.op_type not in ("Shape", "Size") else ()):
                uses[name].append((node, index))
        for name, weight in list(self.weights.items()):
            if name not in self.settled and (is_filled_with(weight, 0) or is_filled_with(weight, 1)):
                self.separated.add(name)
                for (node, index), copy in zip(uses[name][1:], self._new_names(name), strict=False):
                    self._add_copy(name, copy)
                    node.input[index] = copy

    def settle(self) -> None:
        """Marks each part of a merged weight as trained or as a statistic, so that a saved file keeps them apart."""
        reached = self._reached()
        for name in self.separated:
            self.tensors[name].metadata_props.add(key=TRAINABLE_KEY, value=str(name in reached).lower())
            if name not in reached:
                del self.weights[name]
        self.settled |= self.separated

    def _new_names(self, name: str) -> Iterator[str]:
        return (f"{name}_{count}" for count in range(1, 2**31) if f"{name}_{count}" not in self.taken)

    def tied(self) -> dict[str, Trained]:
        tables = {node.input[0] for node in self.graph.node if node.op_type == "Gather" and node.input}
        alike: dict[bytes, list[str]] = defaultdict(list)
        trained: dict[str, Trained] = {}
        for name in sorted(self.weights, key=lambda name: name not in tables):
            weight = self.weights[name]
            owners = alike[diagonal_sample(weight)] if weight.type.rank == 2 and name not in self.settled else []
            # Layers that were cloned from one another are equal too, but then the module has a name for each.
            twins = (
                Trained(trained[owner].parameter, owner, transposed)
                for owner in owners[:_MOST_COMPARED]
                if owner in tables or len({self.module_names.get(each) for each in (name, owner)} - {None}) < 2
                for transposed in (False, True)
                if Payload(self.weights[owner], transposed).matches(weight)
            )
            trained[name] = next(twins, None) or Trained(self._parameter_name(name), name)
            if trained[name].owner == name:
                owners.append(name)
        return trained

    def _parameter_name(self, initializer: str) -> str:
        name = self.module_names.get(initializer, initializer)
        if name in self.taken:
            return initializer
        self.taken.add(name)
        return name


def _looks_learned(name: str, weight: Weight) -> bool:
    """Whether an initializer looks like a weight. Scalars and masks are an exporter's constants."""
    head = elements(weight, 0, 1024)
    lowest = head.min(initial=0)
    is_mask = lowest <= (_MASKED if (head == 0).any() else _FILL) and ((head == 0) | (head == lowest)).all()
    return weight.type.rank > 0 and not is_mask and not _CONSTANT_NAME.search(str(name))


def find_parameters(file: OnnxFile, model: pb.ModelProto) -> Initializers:
    """Finds the initializers that train. Edits `model` so that weights which the exporter merged come apart."""
    parameters = _Parameters(file, model)
    parameters.split_identities()
    parameters.set_buffers_aside(Buffers(model))
    parameters.split_fresh()
    parameters.settle()
    return Initializers(parameters.tied(), parameters.copies, parameters.buffers)


def tied_names(graph: pb.GraphProto, trained: Mapping[str, Trained]) -> dict[str, list[str]]:
    """The further names of a tied embedding, which the exporter lists among the module's but gives to no weight."""
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather" and node.input}
    others = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    looked_up, multiplied = ({trained[name].parameter for name in each if name in trained} for each in (tables, others))
    spare = _module_parameters(graph) - {each.parameter for each in trained.values()}
    tied = looked_up & multiplied
    return {name: sorted(filter(_TABLE_NAME.search, spare)) for name in tied if len(tied) == 1}
