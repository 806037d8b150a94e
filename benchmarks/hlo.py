"""Reads the kernels of a compiled GPU program from its HLO text, with the bytes that each moves."""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z\-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
# These only name or rearrange memory that is already there.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_PRODUCTS = ("__cudnn$conv", "__cublas")


class Kernel(NamedTuple):
    """One launch. `bytes` are its operands' and results', over all the `times` that it runs."""

    name: str
    source: str  # The JAX operation that it is named for.
    result: str
    bytes: int
    times: int
    is_product: bool  # Whether it is a convolution of cuDNN's or a product of cuBLAS's.


class Program(NamedTuple):
    """The kernels of one step, and any loops in which the card would wait for the host."""

    kernels: list[Kernel]
    unknown_loops: list[str]


class _Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def trips(self) -> int | None:
        """A loop's length, if the compiler knows it."""
        known = self.attribute(r'"known_trip_count":(\{.*?\})')
        return int(json.loads(known)["n"]) if known else None

    @property
    def source(self) -> str:
        return self.attribute(r'op_name="(.*?)"')


def read(text: str, steps: int = 1) -> Program:
    """One step of a program that takes so many `steps`, in a loop if there are several.

    What lies outside that loop runs once for all the steps, and is left out. A loop inside a step
    counts as often as it runs, and every branch of a conditional counts once.
    """
    found = {name: (is_entry, body) for is_entry, name, body in _COMPUTATION.findall(text)}
    program = Program([], [])

    def instructions(computation: str) -> Iterator[_Instruction]:
        for line in found[computation][1].splitlines():
            if not (match := _INSTRUCTION.match(line)):
                raise ValueError(f"This line of HLO is not understood: {line[:200]}")
            name, result, operation, operands, attributes = match.groups("")
            yield _Instruction(
                name, result, operation, re.findall(r"%([\w.\-]+)", operands), attributes
            )

    def visit(computation: str, times: int) -> None:
        sizes = {each.name: _bytes(each.result) for each in instructions(computation)}
        for each in instructions(computation):
            target = each.attribute(r'custom_call_target="(.*?)"')
            if each.operation == "while":
                if each.trips is None:
                    program.unknown_loops.append(each.source)
                visit(each.attribute(r"body=%([\w.\-]+)"), times * (each.trips or 1))
            elif each.operation in ("conditional", "call"):
                for inner in re.findall(r"%([\w.\-]+)", each.attributes.partition("metadata")[0]):
                    visit(inner, times)
            elif each.operation not in _FREE:
                moved = times * (sizes[each.name] + sum(sizes[x] for x in each.operands))
                what = each.name, each.source, re.sub(r"\{.*?\}", "", each.result)
                program.kernels.append(Kernel(*what, moved, times, target.startswith(_PRODUCTS)))

    start = next(name for name, (is_entry, _) in found.items() if is_entry)
    if steps > 1:
        *_, loop = (x for x in instructions(start) if x.operation == "while" and x.trips == steps)
        start = loop.attribute(r"body=%([\w.\-]+)")
    visit(start, 1)
    return program


def _bytes(shape: str) -> int:
    """Of an array, or of all in a tuple."""
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for _, bits, sizes in _ARRAY.findall(shape)
    )
