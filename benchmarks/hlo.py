"""Read the kernels and collectives of a compiled program from its text. The tests use this too."""

import math
import re
from typing import NamedTuple

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# These name or regroup buffers, and run nothing.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id", "async-done", "opt-barrier")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)


class Instruction(NamedTuple):
    name: str
    type: str
    operation: str
    operands: list[str]
    attributes: str


class Kernel(NamedTuple):
    name: str
    written: int  # Bytes.
    read: int
    shape: list[int]  # Of its first result.
    operations: list[str]

    @property
    def bytes(self):
        return self.written + self.read


class Collective(NamedTuple):
    kind: str
    values: int


def kernels(text):
    """What the entry computation runs. An operand that a kernel only slices or gathers from counts as what it takes."""
    computations = _computations(text)
    entry = computations[re.search(r"^ENTRY %?(\S+)", text, re.MULTILINE)[1]]

    def kernel(instruction):
        sizes = {name: _bytes(entry[name].type) for name in instruction.operands}
        body = {instruction.name: instruction}
        if instruction.operation == "fusion":
            body = _body(instruction, computations)
            sizes = {name: _bytes_read(instruction, name, computations) for name in instruction.operands}
        if instruction.operation == "conditional":  # Its only use here is for values that overflow.
            sizes = {}
        # A library call's second result is scratch space.
        result = instruction.type.split("]")[0] + "]" if instruction.operation == "custom-call" else instruction.type
        operations = [step.operation for step in body.values()]
        return Kernel(instruction.name, _bytes(result), sum(sizes.values()), _arrays(result)[0][1], operations)

    return [kernel(i) for i in entry.values() if not i.operation.startswith((*_FREE, *_COLLECTIVES, "async-start"))]


def collectives(text):
    return [
        Collective(operation.removesuffix("-start"), sum(math.prod(shape) for _, shape in _arrays(result)))
        for _, result, operation, _, _ in _INSTRUCTION.findall(text)
        if operation.removesuffix("-start") in _COLLECTIVES
    ]


def _computations(text):
    def instructions(body):
        for name, result, operation, operands, attributes in _INSTRUCTION.findall(body):
            names = [operand.split()[-1].split("*/")[-1].lstrip("%") for operand in operands.split(", ") if operand]
            yield name, Instruction(name, result, operation, names, attributes)

    found = re.findall(r"^(?:ENTRY )?%?(\S+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)
    return {name: dict(instructions(body)) for name, body in found}


def _body(fusion, computations):
    return computations[re.search(r"calls=%?([^\s,]+)", fusion.attributes)[1]]


def _bytes_read(fusion, operand, computations):
    body, position = _body(fusion, computations), [str(fusion.operands.index(operand))]
    parameter = next(i for i in body.values() if i.operation == "parameter" and i.operands == position)
    return _bytes_used(parameter, body, computations)


def _bytes_used(array, body, computations):
    def taken(user):
        if user.operation in ("slice", "dynamic-slice", "gather") and user.operands[0] == array.name:
            share = _bytes_used(user, body, computations) / _bytes(user.type)  # A slice may be sliced again.
            return share * _values(user.type) / _values(array.type) * _bytes(array.type)
        if user.operation in ("bitcast", "convert", "copy", "transpose"):
            return _bytes_used(user, body, computations) / _bytes(user.type) * _bytes(array.type)
        return _bytes_read(user, array.name, computations) if user.operation == "fusion" else _bytes(array.type)

    users = [instruction for instruction in body.values() if array.name in instruction.operands]
    return min(_bytes(array.type), round(sum(map(taken, users)))) if users else _bytes(array.type)


def _arrays(result):
    return [(kind, [int(n) for n in dims.split(",") if n]) for kind, dims in re.findall(r"(\w+)\[([\d,]*)\]", result)]


def _values(result):
    return math.prod(_arrays(result)[0][1])


def _bytes(result):
    return sum(math.prod(shape) * int(re.sub(r"\D", "", kind) or 8) // 8 for kind, shape in _arrays(result))
