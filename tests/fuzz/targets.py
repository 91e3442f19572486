"""A case takes a seeded generator and an empty folder, and says whether its input was accepted.

Whatever it raises is a finding. The one way to refuse is a HoldallError of one line.
"""

import contextlib
import functools
import io
import itertools
import json
import re
import signal
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import safetensors.numpy
from captured_cases import FUNCTIONS, captured, with_gradients
from formats.onnx.test_microsoft import CASES as MICROSOFT_CASES
from hold_harness import put_together, taken_apart
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_harness import one_node
from random_programs import random_program

import holdall as ha
from fuzz.graphs import RandomGraph
from fuzz.mutations import EDGES, FLOATS, TEXTS, integer, mutate_json, mutate_message, mutated_bytes, repeats
from holdall.base.units import format_size, parse_size
from holdall.data.text.tokenizer import Tokenizer
from holdall.formats.hold.vocabulary import BUILDERS
from holdall.io.arrays import open_arrays
from holdall.io.buffer_csv import format_buffers, read_buffers
from holdall.plan.pack import pack

MOST_BYTES, MOST_FLOPS = 1 << 24, 1e8  # A model that asks for more is planned, but not run.


class Target(NamedTuple):
    case: Callable
    prepare: Callable = lambda: None


def may_be_refused(case):
    @functools.wraps(case)
    def guarded(rng, folder):
        try:
            with warnings.catch_warnings(action="ignore"):
                case(rng, folder)
        except ha.HoldallError as error:
            assert "\n" not in str(error), "the message has several lines"
            return False
        return True

    return guarded


def use_model(rng, path):
    model, length = ha.load(path), rng.choice([0, 1, 2, 3, 8])
    shapes = {name: [length if isinstance(n, str) else n for n in x.shape] for name, x in model.inputs.items()}
    if sum(np.prod([*filter(None, shape)], dtype=float) for shape in shapes.values()) > MOST_BYTES / 8:
        return
    run = ha.compile(model, threads=rng.randint(1, 2), budget=MOST_BYTES, spill=False)
    numbers = np.random.default_rng(0)
    feed = {name: numbers.integers(-1, 3, shapes[name]).astype(x.dtype) for name, x in model.inputs.items()}
    if run.plan(shapes).flops < MOST_FLOPS:
        may_loop = path.is_file() and re.search(rb"Loop|Scan|loop", path.read_bytes())
    with interrupted_soon() if may_loop else contextlib.nullcontext():
        run(feed)


@contextlib.contextmanager
def interrupted_soon():
    """A loop may rightly run for ever, but Ctrl-C must end it."""
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 1)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@functools.cache
def standard_models():
    """The node tests of ONNX, and ours of ONNX Runtime's own operators: by operator, and with their inputs."""
    by_operator = {}
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            inputs = case.data_sets[0][0]
            if case.model.ByteSize() < 20_000 and all(isinstance(x, np.ndarray | np.generic) for x in inputs):
                by_operator.setdefault(case.model.graph.node[-1].op_type, []).append((case.model, inputs))
    for op, inputs, options in (case.values for case in MICROSOFT_CASES):
        model, feed = one_node(op, *inputs, **{name: each for name, each in options.items() if name != "tolerance"})
        by_operator.setdefault(op, []).append((model, list(feed.values())))
    return by_operator


def standard_model(rng):
    """Shapes, axes and scales become constants, as exporters write them, and often absurd ones."""
    by_operator = standard_models()
    original, inputs = rng.choice(by_operator[rng.choice([*by_operator, *["If", "Loop", "Scan"] * 8])])
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for value, x in zip(model.graph.input, map(np.array, inputs), strict=True):
        if x.ndim <= 1 or rng.random() < 0.3:
            if x.size and x.dtype in ("int64", "float32") and rng.random() < 0.3:
                x.flat[rng.randrange(x.size)] = rng.choice(EDGES if x.dtype == "int64" else FLOATS)
            model.graph.initializer.append(numpy_helper.from_array(x, value.name))
        elif rng.random() < 0.3:
            rng.choice(value.type.tensor_type.shape.dim).dim_param = rng.choice("nm")
    return model


def inflate(rng, model, settings):
    """Makes an attribute huge, or a size wherever it appears, so that the model may stay valid."""
    huge = rng.choice([100_000, 2**24, 2**31, 2**40])
    sizes = [size for value in model.graph.input for size in value.type.tensor_type.shape.dim]
    if settings and rng.random() < 0.5:
        setting = rng.choice(settings)
        setting.i, setting.ints[:] = huge, [rng.choice([each, huge]) for each in setting.ints]
    elif sizes:
        chosen = rng.choice(sizes).dim_value
        for size in sizes:
            size.dim_value = huge if size.dim_value == chosen else size.dim_value


def rearrange(rng, model):
    """Moves the nodes into a function, or the numbers into another file. Returns the bytes of that file."""
    graph, data = model.graph, b""
    if rng.random() < 0.1:
        names = [*dict.fromkeys(x.name for x in (*graph.input, *graph.initializer))], [y.name for y in graph.output]
        model.functions.append(onnx.helper.make_function("local", "F", *names, graph.node, model.opset_import))
        del graph.node[:]
        graph.node.append(onnx.helper.make_node("F", *names, domain="local"))
    for tensor in graph.initializer if rng.random() < 0.1 else ():
        if tensor.raw_data:
            onnx.external_data_helper.set_external_data(tensor, "weights", len(data), len(tensor.raw_data))
            data += tensor.raw_data
            tensor.ClearField("raw_data")
    return data


@may_be_refused
def onnx_file(rng, folder):
    model = standard_model(rng) if rng.random() < 0.9 else RandomGraph(rng, folder).model
    settings = [each for node in model.graph.node for each in node.attribute]
    if inflated := rng.random() < 0.4:
        inflate(rng, model, settings)
    (folder / "weights").write_bytes(rearrange(rng, model))
    for _ in repeats(rng) if not inflated and rng.random() < 0.8 else ():
        part = rng.choice([model, model.graph, *model.graph.input[:1], *settings[:4]])
        mutate_message(rng, part, rng.sample(list(standard_models()), 8))
    raw = model.SerializeToString()
    (folder / "model.onnx").write_bytes(mutated_bytes(rng, raw) if rng.random() < 0.15 else raw)
    use_model(rng, folder / "model.onnx")


def staged(x):
    turns, y = ha.while_loop(lambda turns, y: turns < 3, lambda turns, y: (turns + 1, ha.tanh(y) * x), [0, x])
    grown = ha.while_loop(lambda z: ha.sum(ha.ones_like(z)) < 20, lambda z: [ha.concatenate([z, x])], [x])[0]
    return ha.cond(ha.sum(x) > 0, lambda: y[:1], lambda: grown * 2), turns


@functools.cache
def held_models():
    with tempfile.TemporaryDirectory() as folder:
        ha.capture(staged, ha.TensorType("float32", ("n", 3))).save(Path(folder, "staged.hold"))
        for name in FUNCTIONS:
            captured(name, with_gradients)[0].save(Path(folder, f"{name}.hold"))
        for name in ("products", "conv"):
            captured(name, lambda graph: graph)[0].save(Path(folder, f"{name} alone.hold"))
        paths = [*sorted(Path(folder).iterdir()), *sorted(Path(__file__).parents[1].glob("formats/version-*.hold"))]
        return [path.read_bytes() for path in paths for _ in range(5 if path.stem == "staged" else 1)]


@may_be_refused
def hold_file(rng, folder):
    path, whole = folder / "model.hold", rng.choice(held_models())
    path.write_bytes(mutated_bytes(rng, whole) if (bytewise := rng.random() < 0.1) else whole)
    if not bytewise:
        header, data = taken_apart(path)
        notes = header["__metadata__"]
        graph = notes["holdall.graph"]
        with_settings = [node for node in graph["nodes"] if len(node) > 3]
        part = rng.choice([header, graph, graph["inputs"], *rng.choices(with_settings or [graph], k=3)])
        mutate_json(rng, part, [*BUILDERS, "float64", "int32", "uint8", "bool", "F16", "I64"])
        put_together(path, header, data)
    use_model(rng, path)


@functools.cache
def family_folders():
    import small_families  # It imports PyTorch, which the other fuzzers do without.

    folders = []
    for family in small_families.FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            small_families.saved(folder, family, shard="20KB")
            folders.append({path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())})
    return folders


@may_be_refused
def transformers_folder(rng, folder):
    files = dict(rng.choice(family_folders()))
    name = "config.json" if rng.random() < 0.7 else rng.choice([*files])
    if name.endswith(".json") and rng.random() < 0.9:
        settings = json.loads(files[name])
        mutate_json(rng, settings, ["yarn", "longrope", "llama3", "sliding_attention", "gemma3", "bert", "relu"])
        files[name] = json.dumps(settings).encode()
    else:
        files[name] = mutated_bytes(rng, files[name][:2000]) + files[name][2000:]
    for name, content in files.items():
        (folder / name).write_bytes(content)
    use_model(rng, folder)


@functools.cache
def gguf_files():
    import small_families
    import small_gguf

    def with_a_tokenizer(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<s>", "a", "b", "ab"])
        writer.add_token_scores([0.0, -1.0, -2.0, -3.0])
        writer.add_token_types([3, 1, 1, 1])
        writer.add_bos_token_id(0)

    files = []
    for family, kind in (("llama", "Q4_0"), ("gemma3_text", "Q8_0"), ("phi3", "BF16"), ("gpt2", "Q5_1")):
        with tempfile.TemporaryDirectory() as folder:
            model = small_families.saved(folder, family)
            files.append(small_gguf.written(Path(folder, "model.gguf"), model, kind, with_a_tokenizer).read_bytes())
    return files


@may_be_refused
def gguf_file(rng, folder):
    whole = bytearray(rng.choice(gguf_files()))
    header_bytes = whole.rindex(b".weight") + 40
    if rng.random() < 0.3:
        whole[:header_bytes] = mutated_bytes(rng, bytes(whole[:header_bytes]))
    else:  # What follows a name is its type or rank, and then its value or sizes.
        names = [match.end() for match in re.finditer(rb"[a-z]+\.[\w.]+", whole[:header_bytes])]
        place = rng.choice(names) + rng.choice([0, 4, 4, 4, 8, 12, 16, 20, 24])
        number = integer(rng, int.from_bytes(whole[place : place + 4], "little"))
        whole[place : place + 4] = (number % 2**32).to_bytes(4, "little")
    (path := folder / "model.gguf").write_bytes(whole)
    use_model(rng, path)
    Tokenizer(ha.load(path)).encode("ab a")


DESCRIPTIONS = ["<f4", ">i8", "|b1", "<f2", "<c8", "|S0", "<U3", "|V0", "O", "<M8[s]", "(2,)f4", "(0,)i1", "f4,i2"]


def npy_bytes(rng, array):
    header = {"descr": array.dtype.str, "fortran_order": rng.random() < 0.3, "shape": list(array.shape)}
    if rng.random() < 0.6:
        mutate_json(rng, header, DESCRIPTIONS)
    text = repr({key: tuple(x) if key == "shape" and isinstance(x, list) else x for key, x in header.items()}).encode()
    version = rng.choice([1, 1, 2, 3])
    length = (len(text) % 65536).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + text + array.tobytes()


def npz_bytes(rng, array):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as archive:
        for name in rng.sample(["x.npy", "y.npy", "é/.npy"], rng.randint(1, 2)):
            with archive.open(zipfile.ZipInfo(name) if rng.random() < 0.2 else name, "w") as member:
                member.write(npy_bytes(rng, array))
        if rng.random() < 0.3:
            field = rng.choice(["file_size", "compress_size", "header_offset", "flag_bits", "compress_type"])
            entry = archive.infolist()[0]
            setattr(
                entry, field, integer(rng, getattr(entry, field)) % (2**16 if field[-4:] in ("bits", "type") else 2**64)
            )
    return file.getvalue()


def safetensors_bytes(rng, array):
    whole = safetensors.numpy.save({"x": array, "y": array})
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    mutate_json(rng, header, ["BF16", "F16", "F32", "I64", "BOOL", "F8_E4M3"])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + whole[start:]


@may_be_refused
def array_file(rng, folder):
    array = np.ones([rng.choice([0, 1, 2, 5]) for _ in range(rng.randrange(4))], rng.choice(DESCRIPTIONS[:4]))
    raw = rng.choice([npy_bytes, npz_bytes, safetensors_bytes])(rng, array)
    (folder / "arrays").write_bytes(mutated_bytes(rng, raw, [b"(", b"[", b"L", b"-"]) if rng.random() < 0.4 else raw)
    for source in open_arrays(folder / "arrays", folder).values():
        whole = source.read()
        assert (whole.dtype, whole.shape) == (source.dtype, source.shape)
        if source.shape and source.shape[0] and whole.size and whole.itemsize:
            assert source.rows([source.shape[0] - 1]).tobytes() == whole[-1:].tobytes()


@may_be_refused
def size_text(rng, folder):
    number = rng.choice(
        [str(rng.choice(EDGES)), str(rng.choice(FLOATS)), f"{rng.uniform(0, 2000):.{rng.randrange(25)}f}"]
    )
    text = number + rng.choice(["", " ", "\t", "\n"]) + rng.choice(["", "B", "k", "Ki", "MB", "mib", "G", "TiB", "iB"])
    if rng.random() < 0.5:
        words = [each.encode() for each in (*TEXTS, "\N{KELVIN SIGN}", "\N{ARABIC-INDIC DIGIT THREE}", "_", ",", ".")]
        text = mutated_bytes(rng, text.encode(), words).decode(errors="surrogateescape")
    count = parse_size(text)
    assert count >= 0
    if count < 2**63:
        assert count <= parse_size(format_size(count)) <= count * 1.1


@may_be_refused
def buffer_table(rng, folder):
    rows = [["id", "lower", "upper", "size"]]
    for index in range(rng.randrange(12)):
        lower = rng.randrange(8)
        rows.append([f"b{index}", lower, lower + rng.randrange(5), rng.choice([0, 1, 64, 4096, 2**40, 2**59])])
    for _ in repeats(rng):
        rng.choice(rows[1:] or rows)[rng.randrange(4)] = rng.choice(rng.choice([EDGES, EDGES, EDGES, FLOATS, TEXTS]))
    raw = rng.choice(["\n", "\r\n"]).join(map(rng.choice(",;\t").join, (map(str, row) for row in rows))).encode()
    words = [b'"', b",", b";", b"\r", b"\n", b"total", b",alignment", b"\xef\xbb\xbf"]
    (folder / "buffers.csv").write_bytes(mutated_bytes(rng, raw, words) if rng.random() < 0.5 else raw)
    table = read_buffers(folder / "buffers.csv")
    offsets = pack(table.lower, table.upper, table.sizes).offsets
    buffers = list(zip(*(x.tolist() for x in (table.lower, table.upper, offsets, offsets + table.sizes)), strict=True))
    for (lower, upper, start, end), (first, last, low, high) in itertools.combinations(buffers, 2):
        assert max(lower, first) >= min(upper, last) or max(start, low) >= min(end, high), "two buffers overlap"
    (folder / "again.csv").write_text(format_buffers(table, offsets), "utf-8")
    assert read_buffers(folder / "again.csv").sizes.tolist() == table.sizes.tolist()


def valid_graph(rng, folder):
    """It agrees with ONNX Runtime, and has the same bits at the least budget and after a trip through .hold."""
    graph = RandomGraph(rng, folder)
    if not graph.outputs:
        return False
    model = ha.load(graph.path)
    plain = ha.compile(model, threads=1, optimize=False)(graph.feed)
    scale = max(np.abs(x).max(initial=1) for x in graph.values.values())
    for name, expected in graph.outputs.items():
        np.testing.assert_allclose(plain[name], expected, rtol=0, atol=1e-3 * scale, strict=True, err_msg=name)
    results = [ha.compile(model, threads=2, budget=budget, spill=False)(graph.feed) for budget in (None, "min")]
    if not model.graph.assumptions and not model.graph.is_staged:
        model.save(folder / "model.hold")
        results.append(ha.compile(ha.load(folder / "model.hold"), threads=1)(graph.feed))
    assert all(result[name].tobytes() == y.tobytes() for result in results for name, y in plain.items())
    return True


def valid_program(rng, folder):
    """A network that infers or trains has the plain plan's bits at any budget."""
    program = random_program(rng.getrandbits(32), folder)
    options = {"threads": rng.randint(1, 3), "spill": rng.random() < 0.7, "spill_dir": folder}
    least, most = (program.session(budget=each, **options).plan(program.shapes).peak_bytes for each in ("min", None))
    session = program.session(budget=rng.choice([least, rng.randint(least, most)]), **options)
    assert program.bits(session) == program.bits(program.session(optimize=False, threads=1))
    return True


TARGETS = {
    "onnx": Target(onnx_file, standard_models),
    "hold": Target(hold_file, held_models),
    "folders": Target(transformers_folder, family_folders),
    "gguf": Target(gguf_file, gguf_files),
    "arrays": Target(array_file),
    "sizes": Target(size_text),
    "buffers": Target(buffer_table),
    "graphs": Target(valid_graph),
    "programs": Target(valid_program),
}
