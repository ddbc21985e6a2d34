"""docs/reference.md, from the public names' signatures and docstrings. Run this file to write it."""

import textwrap

import griffe
from surface import MADE_BY_XNPY, ROOT

PAGE = ROOT / "docs/reference.md"
PREFACE = """# Reference

This page is generated from the docstrings. [Tensors](tensors.md) has the rules that all functions share, and
[the op contract](ops.md) has the members of `Backend`.
"""
SECTIONS = {
    "xnpy": {
        "Tensors and backends": "tensor layout dtypes registry backend storage memory",
        "Creating": "creation random exchange casts",
        "Arithmetic and conditions": "elementwise",
        "Math functions": "elementary",
        "Logic and bits": "logic",
        "Products": "gemm contractions",
        "Shapes and parts": "manipulation repeating padding",
        "By ids": "indexing",
        "Along axes": "reductions",
        "Sorting and searching": "sorting searching",
        "About dtypes": "inspection",
        "Compiling and watching": "compile capture profiling finite",
        "Weights": "loading saving quantized formats",
        "Constants": "xnpy",
        "Errors and warnings": "errors",
    },
    "xnpy.nn": {
        "Activations": "activations",
        "Norms": "norms",
        "Weights and ids": "products",
        "Transformers": "attending rotary fused sampling kv_cache static_cache",
        "Convolutions and pools": "convolution pooling",
        "Resizing": "resampling padding",
        "Layers": "layers recurrent recurrence converting",
    },
    "xnpy.onnx": None,
    "xnpy.backends.cpu": None,
    "xnpy.backends.cuda": None,
    "xnpy.conformance": None,
    "xnpy.plugin": None,
}
"""A long section is divided into topics, by the last names of the modules that define its names."""


def _signature(parameters):
    """Without the annotations, which would hide the names."""
    kinds, parts = griffe.ParameterKind, []
    for each in (each for each in parameters if each.name not in ("self", "cls")):
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        text = f"{stars}{each.name}" if stars or each.default is None else f"{each.name}={each.default}"
        parts = [*parts[:-1], text, "/"] if each.kind is kinds.positional_only else [*parts, text]
    return f"({', '.join(parts)})"


def _item(name, found):
    assert found.docstring, f"{found.path} has no docstring"
    is_made = found.is_class and name not in MADE_BY_XNPY and "__init__" in found.all_members
    signature = f"`{_signature(found.parameters)}`" if found.is_function or is_made else ""
    if found.is_class and "NamedTuple" in map(str, found.bases):
        fields = (name for name, each in found.attributes.items() if "property" not in each.labels)
        signature = f"`({', '.join(fields)})`"
    first, *others = found.docstring.value.split("\n\n")
    parts = [f"**`{name}`**{signature}: {' '.join(first.splitlines())}", *others]
    return "- " + textwrap.indent("\n\n".join(parts), "  ").lstrip()


def _members(cls):
    """Its methods and properties, and the fields that have a docstring, but for those that every backend has."""
    protocol = cls.modules_collection["xnpy.core.backend.Backend"]
    skipped = protocol.members if protocol in (cls, *cls.mro()) else ()
    for name, member in sorted(cls.all_members.items(), key=lambda each: each[0].lower()):
        is_public = name not in skipped and (not name.startswith("_") or (name == "__call__" and member.docstring))
        if is_public and (member.is_function or "property" in member.labels or member.docstring):
            yield textwrap.indent(_item(name, member), "  ")


def _section(package, path, topics):
    module = package.modules_collection[path]
    entries, others = {}, []
    for name in module.exports:
        found = module.members.get(name)
        found = found.final_target if found and found.is_alias and found.target_path.startswith("xnpy") else found
        is_own = found and not found.is_alias and not found.is_module
        is_repeat = is_own and path != "xnpy" and name in package.exports and package[name].canonical_path == found.path
        if is_own and not is_repeat and (found.docstring or not found.is_attribute):
            entries[name] = found
        elif name != "nn":
            others.append(f"`{name}`")
    yield f"## {path}"
    yield from [f"Besides the names below: {', '.join(others)}."] * bool(others)
    for title, modules in (topics or {"": None}).items():
        chosen = [name for name, found in entries.items() if not modules or found.module.name in modules.split()]
        yield from [f"### {title}"] * bool(title)
        lines = []
        for name in sorted(chosen, key=str.lower):
            found = entries.pop(name)
            lines += [_item(name, found), *(_members(found) if found.is_class else ())]
        yield "\n".join(lines)
    assert not entries, f"no topic has the modules of {', '.join(entries)}"


def text():
    package = griffe.load("xnpy", search_paths=[ROOT / "src"], allow_inspection=False)
    return PREFACE + "".join(f"\n{part}\n" for each in SECTIONS.items() for part in _section(package, *each))


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
