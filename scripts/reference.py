"""Writes docs/reference.md from the docstrings of the public names: python scripts/reference.py"""

import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import holdall as ha

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
MODULES = ["holdall", *(f"holdall.{name}" for name in ("rewrite", "lite", "ort", "ort.backend", "fluid"))]
INTRODUCTION = """\
# Reference

Every public name, with its signature and docstring. `help(ha.compile)` shows the same with types. The public names are
those below, and the [commands, flags and JSON keys](cli.md); all else may change.

`python scripts/reference.py` writes this page, so edit the docstrings and not the page."""


def public_names(module, path):
    """Yields the path and object of each name in `__all__`, and of those in the modules among them."""
    for name in getattr(module, "__all__", ()):
        thing = getattr(module, name)
        yield f"{path}.{name}", thing
        if inspect.ismodule(thing):
            yield from public_names(thing, f"{path}.{name}")


def returned_classes():
    """Lists the classes that users are handed, though no `__all__` names them."""
    model = ha.capture(lambda x: -x, 1.0)
    compiled = ha.compile(model)
    things = compiled, compiled.plan({"x": ()}), ha.function(abs), model.graph, *model.graph.nodes
    return list(map(type, things))


def signature(function, skip=0):
    """Spells the parameters with their defaults, but without types and private ones."""
    given = list(inspect.signature(function).parameters.values())[skip:]
    shown = [each.replace(annotation=each.empty) for each in given if not each.name.startswith("_")]
    text = str(inspect.Signature(shown)).replace("<factory>", "...")
    return re.sub(r"<(?:class '|function )?([\w.]+)[^>]*>", r"\1", text)


def prose(thing):
    """Turns a docstring into Markdown, in which a section such as `Args:` is a list."""
    paragraphs = []
    for paragraph in (inspect.getdoc(thing) or "").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            paragraph = f"{title}\n" + re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(body))
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def item(title, text):
    return "- " + textwrap.indent(f"`{title}`: {text}", "  ").lstrip()


def members(kind, listed):
    """Yields an item for each public method and property, but for those of a base that is listed itself."""
    inherited = {owner for base in kind.__mro__[1:] if base in listed for owner in base.__mro__}
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("holdall") and owner not in inherited]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner) if not name.startswith("_")):
        member, is_unbound = getattr(kind, name), inspect.isfunction(inspect.getattr_static(kind, name))
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield item(name + signature(member, skip=int(is_unbound)), prose(member))
        elif isinstance(member, property | functools.cached_property):
            yield item(name, prose(member))


def class_parts(title, kind, listed):
    """Yields the paragraphs about a class. Only one that is listed by name shows how to construct it."""
    yield f"### `{title}`"
    if issubclass(kind, enum.Enum):
        yield from (prose(kind), ", ".join(f"`{name}`" for name in kind.__members__))
        return
    if kind in listed and any(map(inspect.isfunction, (kind.__init__, kind.__new__))):
        yield f"`{kind.__name__}{signature(kind)}`"
    yield prose(kind)
    yield from (f"Derives from `{listed[base]}`." for base in kind.__bases__ if base in listed)
    yield "\n".join(members(kind, listed))


def module_parts(path, things, listed):
    """Yields the paragraphs about a module's names: a section for each class or main function, an item for others."""
    items, sections, ops = [], [], []
    for name, thing in sorted(things.items(), key=lambda pair: pair[0].lower()):
        if not callable(thing):
            items.append(item(name, "A constant."))
        elif listed[thing] != f"{path}.{name}":
            items.append(item(name, f"The same as `{listed[thing]}`."))
        elif inspect.isclass(thing):
            sections += class_parts(listed[thing], thing, listed)
        elif path == "holdall" and name not in ha.ops.__all__:
            sections += f"### `{listed[thing]}`", f"`{name}{signature(thing)}`", prose(thing)
        else:
            (ops if path == "holdall" else items).append(item(name + signature(thing), prose(thing)))
    yield from ("\n".join(items), *sections)
    if ops:
        yield from ("### Ops", "\n".join(ops))


def page():
    """Returns the text of the reference."""
    modules, things, listed = {}, defaultdict(dict), {}
    for path in MODULES:
        modules[path] = importlib.import_module(path)
        for name, thing in public_names(modules[path], path):
            if inspect.ismodule(thing):
                modules[name] = thing
                continue
            owner, _, last = name.rpartition(".")
            things[owner][last] = thing
            if callable(thing):
                listed.setdefault(thing, name)

    contents = ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path in modules if ".fluid." not in path)
    parts = [INTRODUCTION, f"{contents}, [ops](#ops) and [returned objects](#returned-objects)."]
    for path, module in modules.items():
        parts += [f"## `{path}`", prose(module), *module_parts(path, things[path], listed)]
    parts += ["## Returned objects", "The functions above return these. They are not imported or constructed by name."]
    for kind in returned_classes():
        parts += class_parts(kind.__name__, kind, listed) if kind not in listed else []
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
