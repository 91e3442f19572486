"""Small damage to bytes, JSON and protobuf messages. What keeps a structure gets past the first checks."""

import copy
import math

from google.protobuf.message import Message

EDGES = [0, 1, -1, 2, 3, 7, 8, 9, 33, 255, 4096, 100_000, 2**24, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 3.0, 1e-30, 1e4, 1e9, 1e30, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "\n", "\0", "é", "\x1b[2J", "../a", "-1", "1e9", "9" * 5000]
JSON_VALUES = [None, True, 2**70, "\ud800", [], [0], [[]], {}, {"floor": [1, 0]}, {"product": [2**40] * 2}, *FLOATS]


def repeats(rng):
    return range(rng.choice([1, 1, 1, 2, 2, 3, 6]))


def integer(rng, number):
    return rng.choice(EDGES) if rng.random() < 0.5 else rng.choice([number - 1, number + 1, -number, number * 2])


def mutated_bytes(rng, whole, words=()):
    raw = bytearray(whole)
    for _ in repeats(rng):
        at, length = rng.randint(0, len(raw)), rng.choice([1, 1, 2, 4, 8, 40])
        match rng.randrange(7):
            case 0:
                raw[at : at + 1] = rng.randbytes(1)
            case 1 if at < len(raw):
                raw[at] ^= 1 << rng.randrange(8)
            case 2:
                raw[at : at + length] = (rng.choice(EDGES) % 256**length).to_bytes(length, "little")
            case 3:
                del raw[at : at + rng.choice([length, len(raw)])]
            case 4:
                raw[at:at] = raw[at : at + length] * rng.choice([1, 2, 300])
            case _:
                raw[at : at + rng.randrange(2)] = rng.choice([b"\0", b"\x80", b"\xff" * 9 + b"\x01", *words])
    return bytes(raw)


def mutate_list(rng, items):
    at, other = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(4):
        case 0:
            del items[at]
        case 1:
            del items[at:]
        case 2:
            items.insert(at, copy.deepcopy(items[other]))
        case 3:
            items.reverse()


def places(nest):
    for key in list(nest) if isinstance(nest, dict) else range(len(nest)):
        yield nest, key
        if isinstance(nest[key], dict | list | tuple):
            yield from places(nest[key])


def mutate_json(rng, whole, words=()):
    """`words` are texts that mean something in this format."""
    for _ in repeats(rng):
        found = list(places(whole))
        if not found:
            return
        (nest, key), (other, other_key) = rng.choice(found), rng.choice(found)
        value, chance = nest[key], rng.random()
        if chance < 0.05:
            del nest[key]
        elif chance < 0.15:
            nest[key] = copy.deepcopy(other[other_key])
        elif chance < 0.25:
            nest[key] = copy.deepcopy(rng.choice(JSON_VALUES))
        elif isinstance(value, bool):
            nest[key] = not value
        elif isinstance(value, int):
            nest[key] = integer(rng, value)
        elif isinstance(value, str):
            nest[key] = rng.choice(rng.choice([TEXTS, words or TEXTS]))
        elif isinstance(value, list) and value:
            mutate_list(rng, value)
        else:
            nest[key] = rng.choice(FLOATS)


def set_fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        for each in () if field.message_type is None else [value] if isinstance(value, Message) else value:
            yield from set_fields(each)


def other_scalar(rng, value, words):
    if isinstance(value, int):
        return integer(rng, value)
    if isinstance(value, float):
        return rng.choice(FLOATS)
    text = rng.choice(words if rng.random() < 0.8 else TEXTS)
    if isinstance(value, str):
        return text
    return text.encode() if rng.random() < 0.5 else mutated_bytes(rng, value)


def mutate_message(rng, whole, words=()):
    """Changes, clears, copies or reorders one field anywhere in it."""
    found = list(set_fields(whole))
    if not found:
        return
    words = [*words, *(each for *_, value in found if isinstance(each := value, str))] or TEXTS
    message, field, value = rng.choice(found)
    is_scalar = isinstance(value, int | float | str | bytes)
    try:
        if isinstance(value, Message) or rng.random() < 0.1:
            message.ClearField(field.name)
        elif is_scalar:
            setattr(message, field.name, other_scalar(rng, value, words))
        elif field.message_type or rng.random() < 0.3:
            mutate_list(rng, value)
        else:
            at = rng.randrange(len(value))
            value[at] = other_scalar(rng, value[at], words)
    except ValueError:  # The field cannot hold that number.
        pass
