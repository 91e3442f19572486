"""A trip through a .hold file, and such a file as JSON that can be edited."""

import json

import holdall as ha


def reloaded(model, folder):
    model.save(folder / "model.hold")
    return ha.load(folder / "model.hold")


def assert_same_bits(actual, expected):
    assert {name: (x.shape, x.tobytes()) for name, x in actual.items()} == {
        name: (x.shape, x.tobytes()) for name, x in expected.items()
    }


def taken_apart(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header["__metadata__"] = {key: json.loads(text) for key, text in header["__metadata__"].items()}
    return header, raw[start:]


def put_together(path, header, data):
    notes = header.get("__metadata__")
    if isinstance(notes, dict):
        texts = {key: json.dumps(note, separators=(",", ":")) for key, note in notes.items()}
        header = {**header, "__metadata__": texts}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path
