"""Stores a linear layer's weight as the right factor of a MatMul, which is where ONNX Runtime's quantisers look.

PyTorch keeps the transpose of that factor. Saving folds the transposition into the stored tensor and marks it, and
loading undoes that, so a weight has one name and one layout everywhere but in the file.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence, Sequence

from holdall.formats.onnx.parameters import TRAINABLE_KEY
from holdall.formats.onnx.schema import TRANSPOSE_KEY, as_dict, pb
from holdall.formats.onnx.structure import drop, namer, names_read, names_read_in
from holdall.formats.onnx.training import training_info
from holdall.formats.onnx.writer import ModelWriter


def _graphs(model: pb.ModelProto) -> list[pb.GraphProto]:
    return [model.graph, *([info.algorithm] if (info := training_info(model)) else [])]


def _replace_nodes(nodes: MutableSequence[pb.NodeProto], new: Sequence[pb.NodeProto]) -> None:
    copies = [pb.NodeProto.FromString(node.SerializeToString()) for node in new]
    del nodes[:]
    nodes.extend(copies)


def _is_standard(node: pb.NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and not node.domain and len(node.output) == 1


class _Folding:
    def __init__(self, writer: ModelWriter) -> None:
        self.writer, self.main, self.unique = writer, writer.model.graph, namer(_graphs(writer.model))
        fed = {each.name for each in self.main.input}
        self.matrices = {
            tensor.name: tensor
            for tensor in self.main.initializer
            if TRAINABLE_KEY in as_dict(tensor.metadata_props) and tensor.name not in fed and writer.attached(tensor)
            if len(tensor.dims) == 2 and all(tensor.dims) and tensor.data_type == pb.TensorProto.FLOAT
        }
        self.transposes: dict[str, str] = {}

    def transpose_of(self, name: str) -> str:
        if name not in self.transposes:
            matrix, payload = self.matrices[name], self.writer.attached(self.matrices[name])
            assert payload
            self.transposes[name] = stored = self.unique(f"{name}.T")
            tensor = self.main.initializer.add(name=stored, data_type=matrix.data_type, dims=matrix.dims[::-1])
            tensor.metadata_props.extend(matrix.metadata_props)
            tensor.metadata_props.add(key=TRANSPOSE_KEY, value=name)
            self.writer.attach(tensor, payload._replace(transposed=not payload.transposed))
        return self.transposes[name]

    def fold(self, graph: pb.GraphProto) -> None:
        views = {
            node.output[0]: node.input[0]
            for node in graph.node
            if _is_standard(node, "Transpose") and node.input[0] in self.matrices
            if all(each.ints == [1, 0] for each in node.attribute)
        }
        nodes = [each for node in graph.node for each in self._as_products(node, views)]
        read = {name for node in nodes for name in names_read(node)} | {each.name for each in graph.output}
        _replace_nodes(graph.node, [x for x in nodes if not views.keys() & x.output or x.output[0] in read])

    def _as_products(self, node: pb.NodeProto, views: dict[str, str]) -> Iterator[pb.NodeProto]:
        settings = {each.name: each.i or each.f for each in node.attribute}
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if _is_standard(node, "Gemm") and is_plain and node.input[1] in self.matrices:
            x, factor, *biases = filter(None, node.input)
            factor = self.transpose_of(factor) if settings.get("transB") else factor
            product = self.unique(f"{node.output[0]}/product") if biases else node.output[0]
            yield pb.NodeProto(name=node.name, op_type="MatMul", input=[x, factor], output=[product])
            for bias in biases:
                name = self.unique(f"{node.name}/Add")
                yield pb.NodeProto(name=name, op_type="Add", input=[product, bias], output=node.output)
            return
        if _is_standard(node, "MatMul") and node.input[1] in views:
            node.input[1] = self.transpose_of(views[node.input[1]])
        yield node


def fold_transposes(writer: ModelWriter) -> ModelWriter:
    """Stores Holdall's marked weights as products read them. A tied embedding is then stored both ways."""
    folding, graphs = _Folding(writer), _graphs(writer.model)
    if not folding.matrices:
        return writer
    for graph in graphs:
        folding.fold(graph)
    kept = {name for graph in graphs for name in names_read_in(graph)}
    kept.update(each.key for info in writer.model.training_info for each in info.update_binding)
    # A transpose takes the place of its matrix, since the order of the weights decides their random numbers.
    tensors = folding.main.initializer
    places = {tensor.name: index for index, tensor in enumerate(tensors)}
    places |= {stored: places[name] for name, stored in folding.transposes.items()}
    tensors.sort(key=lambda tensor: places[tensor.name])
    drop(tensors, lambda tensor: tensor.name in folding.transposes and tensor.name not in kept)
    return writer


def unfold_transposes(model: pb.ModelProto) -> None:
    """Gives each marked initializer the name and shape of its matrix, and each of its readers a Transpose.

    It keeps the mark, by which `OnnxFile.weight` knows the order of its numbers. If the matrix is stored too, it goes.
    """
    main = model.graph
    marked = [(index, x) for index, x in enumerate(main.initializer) if TRANSPOSE_KEY in as_dict(x.metadata_props)]
    if not marked:
        return
    unique, stored = namer(_graphs(model)), {tensor.name: tensor for tensor in main.initializer}
    ports, matrices = {each.name for each in main.input}, {}
    for index, tensor in reversed(marked):
        name = str(as_dict(tensor.metadata_props)[TRANSPOSE_KEY])
        twin, is_matrix = stored.get(name), len(tensor.dims) == 2 and tensor.name not in ports
        is_matrix &= tensor.data_type == pb.TensorProto.FLOAT
        if is_matrix and twin is None and unique(name) == name:
            matrices[tensor.name], tensor.name, tensor.dims[:] = name, name, tensor.dims[::-1]
        elif is_matrix and twin and _is_plain_twin(twin, tensor):
            matrices[tensor.name] = name
            del main.initializer[index]
        else:  # Another tool has edited the file, and this is now a weight like any other.
            unmark(tensor)
    for graph in _graphs(model):
        nodes, missing = [], dict(matrices)
        for node in (*graph.node, None):
            for name in names_read(node) if node else (each.name for each in graph.output):
                if name in missing:
                    nodes.append(pb.NodeProto(name=name, op_type="Transpose", input=[missing.pop(name)], output=[name]))
            nodes += [node] if node else []
        _replace_nodes(graph.node, nodes)


def unmark(tensor: pb.TensorProto) -> None:
    """Says that a tensor holds its own numbers, row by row."""
    drop(tensor.metadata_props, lambda each: each.key == TRANSPOSE_KEY)


def _is_plain_twin(twin: pb.TensorProto, tensor: pb.TensorProto) -> bool:
    is_plain = TRANSPOSE_KEY not in as_dict(twin.metadata_props)
    return is_plain and (twin.data_type, twin.dims[::-1]) == (tensor.data_type, tensor.dims[:])
