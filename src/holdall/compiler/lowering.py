"""Turns a graph into kernel calls on storages, once for all shapes. Views become strides, and run nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence

from holdall.base.units import MIB
from holdall.compiler.lowered import Call, Located, Lowered, Signature, Slot
from holdall.ir import sizes
from holdall.ir.blocks import BLOCK_BYTES, BLOCKS
from holdall.ir.encodings import HALF_BITS, EncodedWeight, decoded_type, stored_form
from holdall.ir.graph import RECOMPUTED, Graph, Node, Value
from holdall.ir.layout import Layout
from holdall.ir.panels import PanelWeight
from holdall.ir.primitive import WHOLE, Primitive, View
from holdall.ir.sizes import Dim
from holdall.ir.stacks import in_files
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, TransposedWeight, Weight, Weights
from holdall.ops.blocks import DecodeBlocks, DecodingMatmul, NibblesMatmul, QuantizedMatmul, RoundGroups, stored_view
from holdall.ops.compressed import CodedMatmul
from holdall.ops.creation import Constant
from holdall.ops.experts import EncodedExpertMatmul, ExpertMatmul
from holdall.ops.indexing import ReadRows, Take
from holdall.ops.pointwise import Copy, SwapIn, SwapOut
from holdall.ops.products import Matmul, PanelMatmul
from holdall.ops.widening import Widen, widening
from holdall.plan.problem import Home
from holdall.plan.tile.geometry import NO_LABEL
from holdall.rewrite.updates import with_early_updates

LARGE_TABLE_BYTES = 128 * MIB  # A smaller table costs little room, and its rows are quicker to take from memory.


def lower(graph: Graph, weights: Weights, swaps: bool, changing: Collection[str] = ()) -> Lowered:
    """Lowers a graph. Without `swaps`, swapping nodes do nothing. A later stage updates the weights in `changing`."""
    return _Lowering(graph, weights, swaps, changing).lowered


def _row_major_results(graph: Graph) -> set[Value]:
    """The results to write in row-major order. One that other work reads suits that work, and is copied."""
    unread = set(graph.outputs.values()).difference(*(node.inputs for node in graph.nodes))
    return unread | set(graph.updates.values())


def _read_only_by(graph: Graph, kind: type[Primitive], index: int, among: Collection[Value]) -> set[Value]:
    """The values, `among` some, whose only use is as input `index` of a `kind` of primitive."""
    reads = Counter(x.inputs[index] for x in graph.nodes if isinstance(x.primitive, kind) and x.inputs[index] in among)
    uses = graph.use_counts() if reads else reads
    return {value for value in reads if uses[value] == reads[value]}


def looked_up_tables(graph: Graph, weights: Weights) -> set[str]:
    """The large matrices in files that runs only look rows up in. Those are read on demand."""
    large = {
        each.value: name
        for name, each in graph.parameters.items()
        if name not in graph.updates and each.value.type.rank == 2
        if type(stored := stored_form(weights[name])) is FileWeight and stored.nbytes >= LARGE_TABLE_BYTES
    }
    return {large[value] for value in _read_only_by(graph, Take, 0, large)} if large else set()


def _placed(
    primitive: Primitive, given: Sequence[Layout], delivered: Sequence[bool], types: Sequence[ValueType]
) -> tuple[list[int], list[Layout]]:
    """The inputs that need a dense copy, and the layouts of the results."""
    copied = [index for index, layout in enumerate(given) if not primitive.accepts(index, layout)]
    read = [Layout.dense(layout.type) if index in copied else layout for index, layout in enumerate(given)]
    if isinstance(primitive, View):
        return copied, primitive.view(read[0])
    return copied, primitive.place_results(read, types, delivered)


def _signature(
    primitive: Primitive, given: Sequence[Layout], nbytes: Sequence[Dim], storages: Sequence[int], checks_data: bool
) -> Signature:
    """Describes a call. `given` and `nbytes` go by operand. Inputs of one slot have one number in `storages`."""
    count = len(storages)
    call = primitive.call([*given[:count]], [*given[count:]])
    layouts = (*call.inputs, *call.outputs)

    def replaces(write: int, read: int) -> bool:
        old, new = call.inputs[read], call.outputs[write]
        alike = old[1:] == new[1:] and old.dtype.itemsize == new.dtype.itemsize
        return alike and nbytes[read] == nbytes[count + write] and primitive.overwrites(write, read)

    overwrites = tuple(
        (write, read)
        for write in range(len(given) - count)
        for read in range(count)
        if all(replaces(write, other) for other in range(count) if storages[other] == storages[read])
    )
    numbers: dict[Hashable, int] = {WHOLE: NO_LABEL}
    axes = call.axes or [[WHOLE] * layout.rank for layout in layouts]
    labels = tuple(tuple(numbers.setdefault(label, len(numbers)) for label in each) for each in axes)
    traits = call.period, call.flops, overwrites, checks_data, primitive.repeatable
    return Signature(call.kernel, tuple(call.attrs), layouts, labels, count, *traits)


def _on_stored_stack(product: ExpertMatmul, stack: Located) -> tuple[Primitive, Located]:
    """A product by experts and its stack, in the form that reads halves or a file's bytes as they are."""
    if stack.slot.bands:
        encodings = tuple(each.encoding for each in stack.slot.bands)
        return EncodedExpertMatmul(product.backwards, encodings), Located(stack.slot, Layout.dense(stack.slot.type))
    if stack.encoding and stack.encoding not in BLOCKS:
        return EncodedExpertMatmul(product.backwards, (stack.encoding,)), stack.stored
    return product, stack


class _Lowering:
    def __init__(self, graph: Graph, weights: Weights, swaps: bool, changing: Collection[str]) -> None:
        inputs, outputs = ({name: value.type for name, value in part.items()} for part in (graph.inputs, graph.outputs))
        self.lowered = Lowered(inputs, outputs, dict.fromkeys(graph.assumptions))
        self.swaps = swaps
        self.results = _row_major_results(graph)
        self.located: dict[Value, Located] = {}
        self.dense_copies: dict[Located, Located] = {}
        self.rounded: dict[tuple[Located, str], Located] = {}  # Activations, for products by weights of an encoding.
        self.checked: set[str] = set()  # The names of the calls that check data. Their copies need not.
        self.numbers: dict[Signature, int] = {}
        self.seen: dict[Hashable, int] = {}  # By the arguments of `_signature`, which the layers of a model repeat.
        self.placed: dict[Hashable, tuple[list[int], list[Layout]]] = {}  # Likewise for `_placed`.
        for name, value in graph.inputs.items():
            self.located[value] = self._new(name, Layout.dense(value.type), Home.FEED)
        stacks = _read_only_by(graph, ExpertMatmul, 1, {each.value for each in graph.parameters.values()})
        tables = looked_up_tables(graph, weights)
        for name, parameter in graph.parameters.items():
            if name in graph.updates or name in changing:
                self.located[parameter.value] = self._new(name, Layout.dense(parameter.value.type), Home.STATE)
            else:
                on_demand = self._on_demand(name, weights[name]) if parameter.value in stacks else None
                self.located[parameter.value] = on_demand or self._unchanging(name, weights[name])
                self.located[parameter.value].slot.is_on_demand |= name in tables
        with sizes.recording(self.lowered.assumptions):
            for node in with_early_updates(graph):
                self.located.update(zip(node.outputs, self._lower(node), strict=True))
            self._deliver(graph)
        self.lowered.signatures += self.numbers

    def _new(self, name: str, layout: Layout, home: Home = Home.TEMPORARY) -> Located:
        slots, value_type = self.lowered.slots, layout.type
        slots.append(Slot(len(slots), name, value_type, value_type.nbytes, home))
        return Located(slots[-1], layout)

    def _on_demand(self, name: str, stack: Weight) -> Located | None:
        """Gives a slot to a stack of experts, if runs can read the chosen ones from where they lie."""
        if not (found := in_files(stack)):
            return None
        stored = ValueType(BLOCK_BYTES, (stack.type.shape[0], sum(each.nbytes for each in found.bands)))
        slot = self._new(name, Layout.dense(stored), Home.FILE).slot
        slot.is_on_demand, slot.bands = True, found.bands
        return Located(slot, Layout.dense(stack.type))

    def _unchanging(self, name: str, weight: Weight) -> Located:
        """Gives a slot to a weight that runs read in the form in which it is kept."""
        if isinstance(weight, EncodedWeight):
            return self._unchanging(name, weight.stored).decoded(weight.encoding)
        located = self._new(name, Layout.dense(weight.type), Home.FILE if isinstance(weight, FileWeight) else Home.HELD)
        if isinstance(weight, PanelWeight):
            located.slot.panels = weight.panels
        elif isinstance(weight, TransposedWeight):
            return Located(located.slot, Layout.dense(weight.stored.type).transpose((1, 0)))
        return located

    def _lower(self, node: Node) -> list[Located]:
        primitive, types = node.primitive, [value.type for value in node.outputs]
        if isinstance(primitive, Constant):
            result = self._new(node.name, Layout.dense(types[0]), Home.FEED)
            result.slot.constant = primitive.array
            return [result]
        inputs = [self.located[value] for value in node.inputs]
        if isinstance(primitive, SwapOut | SwapIn) and not self.swaps:
            return inputs
        if isinstance(primitive, Widen) or (isinstance(primitive, DecodeBlocks) and inputs[0].is_whole):
            return [inputs[0].decoded(primitive.encoding)]
        delivered = tuple([value in self.results for value in node.outputs])
        use = primitive, tuple([each.layout for each in inputs]), delivered
        if (placed := self.placed.get(use)) is None:
            placed = self.placed[use] = _placed(*use, types)
        copied, layouts = placed
        for index in copied:
            if (each := inputs[index]) not in self.dense_copies:
                self.dense_copies[each] = self._copy(f"{node.name}/dense", each)
            inputs[index] = self.dense_copies[each]
        if isinstance(primitive, View):
            return [Located(inputs[0].slot, layout, inputs[0].encoding) for layout in layouts]
        outputs = [self._new(value.name, layout) for value, layout in zip(node.outputs, layouts, strict=True)]
        outputs[0].slot.swapped = isinstance(primitive, SwapOut)
        self._emit(node.name, primitive, inputs, outputs)
        return outputs

    def _copy(self, name: str, source: Located) -> Located:
        target = self._new(name, Layout.dense(source.layout.type))
        self._emit(name, Copy(), [source], [target])
        return target

    def _emit(self, name: str, primitive: Primitive, inputs: Sequence[Located], outputs: Sequence[Located]) -> None:
        """Appends a call. A product reads a weight's panels in place; any other reader gets a short-lived copy."""
        reads = list(inputs)
        if isinstance(primitive, CodedMatmul) and primitive.rounds and inputs[1].layout.strides[0] == 1:
            return self._round_for_codes(name, primitive, inputs, outputs[0])
        if isinstance(primitive, ExpertMatmul):
            primitive, reads[1] = _on_stored_stack(primitive, reads[1])
        if any(each.encoding in BLOCKS for each in reads):
            if self._read_blocks(name, primitive, reads, outputs[0]):
                return None
            reads = [self._plain(name, each) if each.encoding in BLOCKS else each for each in reads]
        if any(each.encoding for each in reads):
            if isinstance(primitive, Take):
                return self._take_encoded(name, reads, outputs[0])
            primitive, reads = self._reading_encoded(name, primitive, reads, outputs)
        for index, (slot, layout, _) in enumerate(reads):
            if slot.panels and index == 1 and (product := PanelMatmul.of(primitive, layout, slot.panels)):
                primitive = product
            else:
                reads[index] = self._plain(name, reads[index])
        self._append(name, primitive, reads, outputs)

    def _plain(self, name: str, located: Located) -> Located:
        """The value in a slot of plain numbers, which for a weight in panels or an encoding is a copy of all of it."""
        slot, layout, encoding = located
        primitive: Primitive
        if slot.panels:
            primitive, whole = Copy(), Layout.dense(slot.panels.stored_type).transpose(slot.panels.weight_axes)
        elif encoding:
            primitive, whole = (DecodeBlocks if encoding in BLOCKS else Widen)(encoding), Layout.dense(slot.type)
        else:
            return located
        plain = self._new(f"{name}/plain", Layout.dense(decoded_type(whole.type, encoding) if encoding else whole.type))
        self._append(plain.slot.name, primitive, [Located(slot, whole)], [plain])
        return Located(plain.slot, layout)

    def _read_blocks(self, name: str, primitive: Primitive, inputs: Sequence[Located], output: Located) -> bool:
        """Appends a lookup or a product that reads a weight's blocks as they are. Returns False for any other call."""
        if isinstance(primitive, Take):
            (slot, layout, encoding), *others = inputs
            if not (encoding and layout.rank == 2 and (table := stored_view(layout, encoding))):
                return False
            shape = (*output.layout.shape[:-1], table.shape[-1])
            rows = self._new(f"{name}/stored", Layout.dense(ValueType(table.dtype, shape)))
            self._emit(name, primitive, [Located(slot, table), *others], [rows])
            self._append(f"{name}/plain", DecodeBlocks(encoding), [rows], [output])
            return True
        if not isinstance(primitive, Matmul) or primitive.batch or (encoding := inputs[1].encoding) not in BLOCKS:
            return False
        assert encoding
        left, right, *addends, result = (
            each._replace(layout=primitive.matrix(index, each.layout)) for index, each in enumerate([*inputs, output])
        )
        by_rows = stored_view(right.layout.transpose((1, 0)), encoding)
        if not (stored := by_rows or stored_view(right.layout, encoding)):
            return False
        left = self._rounded(name, left, encoding) if by_rows else self._plain(name, left)
        reads = [left, Located(right.slot, stored), *(self._plain(name, each) for each in addends)]
        self._append(name, (QuantizedMatmul if by_rows else DecodingMatmul)(encoding, primitive.relu), reads, [result])
        return True

    def _round_for_codes(self, name: str, product: CodedMatmul, inputs: Sequence[Located], output: Located) -> None:
        rows = Matmul(0, output.layout.rank - 1, 1)
        left, result = (each._replace(layout=rows.matrix(0, each.layout)) for each in (inputs[0], output))
        factors = (self._plain(name, each._replace(layout=each.layout.transpose((1, 0)))) for each in inputs[1:])
        reads = [self._rounded(name, left, product.coding), *factors]
        self._append(name, NibblesMatmul(product.coding, product.block), reads, [result])

    def _rounded(self, name: str, left: Located, encoding: str) -> Located:
        if (left, encoding) not in self.rounded:
            rounding, plain = RoundGroups(encoding), self._plain(name, left)
            rounded = self._new(f"{name}/rounded", Layout.dense(rounding.infer([left.layout.type])[0]))
            self._append(rounded.slot.name, rounding, [plain], [rounded])
            self.rounded[left, encoding] = rounded
        return self.rounded[left, encoding]

    def _reading_encoded(
        self, name: str, primitive: Primitive, inputs: Sequence[Located], outputs: Sequence[Located]
    ) -> tuple[Primitive, list[Located]]:
        """A call's primitive and inputs, with a short-lived copy of each encoded one that its kernel cannot read."""
        dtypes = [each.layout.dtype for each in outputs]
        primitive, as_stored = widening(primitive, tuple([each.encoding for each in inputs]), dtypes)
        return primitive, [
            self._plain(name, each) if each.encoding and index not in as_stored else each.stored
            for index, each in enumerate(inputs)
        ]

    def _take_encoded(self, name: str, inputs: Sequence[Located], output: Located) -> None:
        """Picks rows of a table as they are stored, and widens only those."""
        table, *others = inputs
        assert table.encoding
        rows = self._new(f"{name}/stored", output.layout._replace(dtype=HALF_BITS))
        self._emit(name, Take(), [table.stored, *others], [rows])
        self._append(f"{name}/plain", Widen(table.encoding), [rows], [output])

    def _append(self, name: str, primitive: Primitive, inputs: Sequence[Located], outputs: Sequence[Located]) -> None:
        if isinstance(primitive, Take) and inputs[0].slot.is_on_demand:
            primitive = ReadRows()
        is_copy = name.startswith(RECOMPUTED)
        checks_data = primitive.checks_data and not (is_copy and name.removeprefix(RECOMPUTED) in self.checked)
        if checks_data:
            self.checked.add(name)
        slots, layouts, _ = zip(*inputs, *outputs, strict=True)
        nbytes, storages = tuple([slot.nbytes for slot in slots]), tuple(map(slots.index, slots[: len(inputs)]))
        use = primitive, layouts, nbytes, storages, checks_data
        if (number := self.seen.get(use)) is None:
            number = self.seen[use] = self.numbers.setdefault(_signature(*use), len(self.numbers))
        self.lowered.calls.append(Call(name, number, slots, is_copy and not checks_data))

    def _fills_slot(self, located: Located) -> bool:
        slot, layout, encoding = located
        is_whole = not encoding and layout == Layout.dense(layout.type) and layout.type.nbytes == slot.nbytes
        return slot.home == Home.TEMPORARY and is_whole

    def _deliver(self, graph: Graph) -> None:
        """Has each result written straight to its place where that is safe, and copied there otherwise."""
        for name, value in graph.outputs.items():
            located = self.located[value]
            slot = (located if self._fills_slot(located) else self._copy(name, located)).slot
            slot.name, slot.home = name, Home.OUTPUT

        changes = [
            (self.located[graph.parameters[name].value].slot, self.located[new]) for name, new in graph.updates.items()
        ]
        direct = self._direct_changes(changes)
        for old, new in changes:
            if new.slot not in direct:
                # A weight that is read while others change is first copied, so that they all change at once.
                new = self._copy(old.name, self._copy(f"{old.name}/next", new) if new.slot.home == Home.STATE else new)
            new.slot.name, new.slot.home, new.slot.replaces = old.name, Home.STATE, old

    def _direct_changes(self, changes: Sequence[tuple[Slot, Located]]) -> set[Slot]:
        """The new values whose calls write nothing else, and read no changing weight but in place."""
        signatures = list(self.numbers)
        uses = Counter(slot for call in self.lowered.calls for slot in call.slots)
        uses.update(new.slot for _, new in changes)
        old_of = {new.slot: old for old, new in changes if self._fills_slot(new) and uses[new.slot] == 2}
        direct: set[Slot] = set()
        for call in self.lowered.calls:
            signature = signatures[call.signature]
            reads, writes = call.slots[: signature.input_count], call.slots[signature.input_count :]
            if signature.checks_data or not all(slot in old_of for slot in writes):
                continue
            in_place = {reads[read] for write, read in signature.overwrites if old_of[writes[write]] is reads[read]}
            if all(slot in in_place for slot in reads if slot.home == Home.STATE):
                direct.update(writes)
        return direct
