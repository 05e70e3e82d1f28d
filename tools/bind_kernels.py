"""Makes the kernels' call table and Python stub from their prototypes.

Without arguments it rewrites the stub. The build runs it with --c, so it needs only the standard
library. gradwire/_kernels/c/api.h says what a prototype may hold.
"""

import argparse
import keyword
import re
import runpy
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "gradwire/_kernels/c"
STUB = ROOT / "stubs/_gradwire_native.pyi"
NOTICE = "Written by tools/bind_kernels.py from gradwire/_kernels/c/api/. Do not edit."
LINE_LENGTH = 100

# For each C type, its gw_kind and its Python type.
SCALARS = {
    "int64_t": ("GW_SIGNED", "int"),
    "uint64_t": ("GW_UNSIGNED", "int"),
    "uint32_t": ("GW_UNSIGNED", "int"),
    "size_t": ("GW_UNSIGNED", "int"),
    "double": ("GW_FLOAT", "float"),
    "bool": ("GW_BOOL", "bool"),
}
# For each array type of api.h, the sizes that its items may have, and its Python type.
ARRAYS = {
    f"{name}_{direction}": described
    for direction in ("in", "out")
    for name, described in {
        "bytes": ("GW_AS_BYTES", "_Buffer"),
        "items": ("1 | 2 | 4 | 8", "_Buffer"),
        "reals": ("GW_REAL_SIZES", "NDArray[np.float32 | np.float64]"),
        "u16": ("2", "NDArray[np.uint16]"),
        "u32": ("4", "NDArray[np.uint32]"),
        "u64": ("8", "NDArray[np.uint64 | np.int64]"),
        "f32": ("4", "NDArray[np.float32]"),
        "f64": ("8", "NDArray[np.float64]"),
    }.items()
}

STUB_HEAD = f"""# {NOTICE}

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

BEST_LEVEL: int
SOURCE_CHECKSUM: int

def use_level(level: int, /) -> None: ...
def blank(size: int, /) -> bytes: ...
def populate(array: NDArray[Any], /) -> None: ...
def call_exactly(function: Callable[[], _T], /) -> _T: ...
"""


class Variable(NamedTuple):
    type: str
    name: str


class Kernel(NamedTuple):
    name: str
    comment: str
    parameters: list[Variable]
    returns: str
    result: str | None  # The type that its `result` parameter points to.

    def in_order(self, positional: tuple[object, ...], named: dict[str, object]) -> tuple[Any, ...]:
        """A call's arguments, for tools that stand in for the binding."""
        return (*positional, *(named[name] for _, name in self.parameters[len(positional) :]))


@dataclass
class Header:
    """The declarations in one file of api/."""

    name: str
    constants: list[str] = field(default_factory=list)
    structs: dict[str, list[Variable]] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)


class DeclarationError(Exception):
    """A header holds something that cannot be bound."""


COMMENT = r"/\*(?:(?!\*/).)*\*/"
DECLARATION = re.compile(
    rf"""\s*(?:
        enum\s*\{{(?P<constants>[^}}]*)\}};
      | typedef\s+struct\s*\{{(?P<fields>[^}}]*)\}}\s*(?P<struct>gw_\w+);
      | (?:(?P<comment>{COMMENT})\n)?(?P<returns>\w+)\s+gw_(?P<name>\w+)\((?P<parameters>[^)]*)\);
      | {COMMENT}
    )\s*""",
    re.S | re.X,
)


def without_comments(text: str) -> str:
    return re.sub(COMMENT, "", text, flags=re.S)


def parse_variable(text: str, types: set[str]) -> Variable:
    words = text.split()
    if len(words) != 2 or words[0] not in types or not words[1].isidentifier():
        raise DeclarationError(f"`{' '.join(words)}` is not a name with a type that api.h allows")
    if keyword.iskeyword(words[1]):
        raise DeclarationError(f"`{words[1]}` is a keyword in Python")
    return Variable(*words)


def parse_fields(text: str) -> list[Variable]:
    fields = []
    for line in without_comments(text).split(";")[:-1]:
        type, names = line.split(maxsplit=1)
        fields += [parse_variable(f"{type} {name}", {*SCALARS}) for name in names.split(",")]
    return fields


def parse_kernel(found: re.Match[str], header: Header) -> Kernel:
    name, returns, result = found["name"], found["returns"], None
    listed = [text for text in without_comments(found["parameters"]).split(",") if text != "void"]
    if listed and (pointer := re.fullmatch(r"\s*(\w+) \*result", listed[-1])):
        result, listed = pointer[1], listed[:-1]
        if returns != "int64_t" or result not in {*SCALARS, *header.structs}:
            raise DeclarationError(
                f"gw_{name} must return int64_t, with a scalar or a struct from above as `result`"
            )
    if returns not in {*SCALARS, "void"}:
        raise DeclarationError(f"gw_{name} cannot return {returns}; use a `result` parameter")
    comment = re.sub(r"^/\*|\*/$|\n \*", " ", found["comment"] or "")
    parameters = [parse_variable(text, {*SCALARS, *ARRAYS}) for text in listed]
    return Kernel(name, " ".join(comment.split()), parameters, returns, result)


def parse(path: Path) -> Header:
    header, text, at = Header(path.name), path.read_text(encoding="utf-8"), 0
    try:
        while at < len(text):
            if not (found := DECLARATION.match(text, at)):
                raise DeclarationError("expected a prototype, a struct or an enum")
            if found["constants"]:
                names = without_comments(found["constants"])
                header.constants += re.findall(r"(?:^|,)\s*GW_(\w+)", names)
            elif found["struct"]:
                header.structs[found["struct"]] = parse_fields(found["fields"])
            elif found["name"]:
                header.kernels.append(parse_kernel(found, header))
            at = found.end()
    except DeclarationError as error:
        line = text.count("\n", 0, at) + 1
        raise DeclarationError(f"{path}:{line}: {error}") from None
    return header


def read_headers(source: Path = SOURCE) -> list[Header]:
    return [parse(path) for path in sorted(source.glob("api/*.h"))]


def kernels_by_name() -> dict[str, Kernel]:
    """In the order of the table."""
    return {kernel.name: kernel for header in read_headers() for kernel in header.kernels}


def class_name(struct: str) -> str:
    return struct.removeprefix("gw_").title().replace("_", "")


def results_of(kernel: Kernel, header: Header) -> list[Variable]:
    """What Python gets: nothing, one scalar, or a struct's fields."""
    type = kernel.result or kernel.returns
    return header.structs.get(type, [] if type == "void" else [Variable(type, "")])


def c_api(headers: list[Header]) -> str:
    lines = [f"/* {NOTICE} */", "#pragma once", '#include "api.h"', ""]
    lines += [
        "/* Each level's copy of a kernel gets a name of its own. */",
        "#if defined(GW_LEVEL)",
    ]
    lines += ["#define AT_LEVEL(name) PASTE_LEVEL(name, GW_LEVEL)"]
    lines += ["#define PASTE_LEVEL(name, level) PASTE_EXPANDED(name, level)"]
    lines += ["#define PASTE_EXPANDED(name, level) name##level"]
    lines += [f"#define gw_{k.name} AT_LEVEL(gw_{k.name}_)" for h in headers for k in h.kernels]
    lines += ["#endif", "", *(f'#include "api/{header.name}"' for header in headers)]
    return "\n".join(lines) + "\n"


def c_call(kernel: Kernel, header: Header) -> str:
    """The function that unpacks generic arguments for one kernel, and packs its results."""
    body, passed = ["(void)args, (void)results;"], []
    for k, (type, _) in enumerate(kernel.parameters):
        if type == "uint32_t":
            body.append(f"REQUIRE(args[{k}].i <= UINT32_MAX);")
        if type in ARRAYS:
            passed.append(f"({type}){{args[{k}].data, args[{k}].n, args[{k}].item}}")
        else:
            passed.append(f"({type})args[{k}].{'f' if type == 'double' else 'i'}")
    call = f"gw_{kernel.name}({', '.join(passed + ['&result'] * bool(kernel.result))})"
    if kernel.result:
        body += [f"{kernel.result} result = {{0}};", f"REQUIRE({call} == 0);"]
    else:
        body.append(
            f"{call};" if kernel.returns == "void" else f"{kernel.returns} result = {call};"
        )
        body += ["REQUIRE(result != GW_MISUSE);"] * (kernel.returns == "int64_t")
    for k, (type, name) in enumerate(results_of(kernel, header)):
        value = f"result.{name}" if name else "result"
        body.append(f"results[{k}].{'f' if type == 'double' else 'i'} = {value};")
    head = f"static int call_{kernel.name}(const gw_arg *args, gw_scalar *results) {{"
    return "\n    ".join([head, *body, "return 0;"]) + "\n}"


def c_fields(variables: list[Variable]) -> str:
    def described(type: str) -> str:
        if type in SCALARS:
            return f"{SCALARS[type][0]}, 0"
        return f"{'GW_READ' if type.endswith('_in') else 'GW_WRITE'}, {ARRAYS[type][0]}"

    fields = ", ".join(f'{{"{name}", {described(type)}}}' for type, name in variables)
    return f"(const gw_field[]){{{fields}}}" if fields else "NULL"


def c_table(headers: list[Header]) -> str:
    """Compiled once for each level, like the kernels."""
    lines, entries = [f"/* {NOTICE} */", '#include "dispatch.h"'], []
    for header in headers:
        for kernel in header.kernels:
            name, parameters, results = kernel.name, kernel.parameters, results_of(kernel, header)
            fits = f"{len(parameters)} <= GW_MAX_ARGS && {len(results)} <= GW_MAX_RESULTS"
            lines += ["", f'_Static_assert({fits}, "{name} is too wide");', c_call(kernel, header)]
            type = "NULL"
            if kernel.result and kernel.result in header.structs:
                type = f'"{STUB.stem}.{class_name(kernel.result)}"'
            entries.append(
                f'    {{"{name}", call_{name}, {len(parameters)}, {len(results)},\n'
                f"     {c_fields(parameters)},\n     {c_fields(results)}, {type}}},"
            )
    lines += ["", "const gw_kernel AT_LEVEL(gw_kernels_)[] = {", *entries, "    {0},", "};"]
    constants = [f'    {{"{name}", GW_{name}}},' for h in headers for name in h.constants]
    lines += ["", "const gw_constant AT_LEVEL(gw_constants_)[] = {", *constants, "    {0},", "};"]
    return "\n".join(lines) + "\n"


def stub_function(kernel: Kernel) -> str:
    """Laid out as `ruff format` would leave it."""
    type = kernel.result or kernel.returns
    returns = (
        SCALARS[type][1] if type in SCALARS else "None" if type == "void" else class_name(type)
    )
    listed = [f"{name}: {(SCALARS | ARRAYS)[type][1]}" for type, name in kernel.parameters]
    start, end = f"def {kernel.name}(", f") -> {returns}:" + " ..." * (not kernel.comment)
    lines = [start + ", ".join(listed) + end]
    if len(lines[0]) > LINE_LENGTH:
        lines = [start, *(f"    {one}," for one in listed), end]
    if kernel.comment:
        docstring = f'"""{kernel.comment}"""'
        lines += [f"    {line}" for line in textwrap.wrap(docstring, LINE_LENGTH - 4)]
    return "\n".join(lines) + "\n" * bool(kernel.comment)


def stub(headers: list[Header]) -> str:
    parts = [STUB_HEAD]
    for header in headers:
        parts.append(f"# api/{header.name}\n")
        if header.constants:
            parts.append("".join(f"{name}: int\n" for name in header.constants))
        for struct, fields in header.structs.items():
            lines = "".join(f"    {name}: {SCALARS[type][1]}\n" for type, name in fields)
            parts.append(f"class {class_name(struct)}(NamedTuple):\n{lines}")
        parts.append("\n".join(map(stub_function, header.kernels)).rstrip() + "\n")
    return "\n".join(parts)


def write_c(folder: Path, headers: list[Header], source: Path = SOURCE) -> None:
    checksum = runpy.run_path(str(source.with_name("sources.py")))["checksum"](source)
    files = {
        "kernel_api.h": c_api(headers),
        "kernel_table.c": c_table(headers),
        "source_checksum.h": f"#define GW_SOURCE_CHECKSUM {checksum}\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        # A file that is left alone causes no recompiling.
        if not (path := folder / name).exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--c", type=Path, metavar="FOLDER", help="write the C there, not the stub")
    folder = parser.parse_args().c
    try:
        headers = read_headers()
    except DeclarationError as error:
        raise SystemExit(str(error)) from None
    if folder:
        write_c(folder, headers)
    else:
        STUB.write_text(stub(headers), encoding="utf-8")


if __name__ == "__main__":
    main()
