"""The work in a program that XLA has compiled for a GPU, read from its text."""

import dataclasses
import functools
import math
import re

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<op>[\w-]+)\((?P<rest>.*)")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
_KERNELS = ("fusion", "custom-call", "copy")  # the others only pass buffers on


@dataclasses.dataclass(frozen=True)
class Work:
    multiplications: float = 0  # in cuDNN's convolutions and cuBLAS's matrix products
    bytes_written: float = 0  # by all kernels. The time of the cheap ones follows it

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(
            self.multiplications + times * other.multiplications, self.bytes_written + times * other.bytes_written
        )


def of(text: str) -> Work:
    """A loop's body counts once for each turn. If their number depends on the data, the work is not a number."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text))

    @functools.cache
    def of_body(name: str) -> Work:
        lines = [match for line in bodies[name].splitlines() if (match := _INSTRUCTION.match(line))]
        types, total = {line["name"]: line["type"] for line in lines}, Work()
        for line in lines:
            if line["op"] == "while":
                known = re.findall(r'"known_trip_count":\{"n":"(\d+)', line["rest"])
                turns = int(known[0]) if known else math.nan
                total = total.plus(of_body(_field(r"body=%([\w.-]+)", line["rest"])), turns)
            elif line["op"] == "call":
                total = total.plus(of_body(_field(r"to_apply=%([\w.-]+)", line["rest"])))
            elif line["op"] in _KERNELS:
                total = total.plus(_of_kernel(line, types))
        return total

    return of_body(_field(r"(?m)^ENTRY %(\S+)", text))


def _of_kernel(line: re.Match[str], types: dict[str, str]) -> Work:
    results, rest = _ARRAY.findall(line["type"]), line["rest"]
    operands = [_sizes(_ARRAY.findall(types[name])[0][1]) for name in re.findall(r"%([\w.-]+)", rest.split(")")[0])]
    shape, multiplications = _sizes(results[0][1]), 0
    if "__cudnn$conv" in rest:  # its labels are those of the forward convolution, whichever way it runs
        kernel = shape if "BackwardFilter" in rest else operands[1]
        output = operands[1] if "BackwardFilter" in rest else operands[0] if "BackwardInput" in rest else shape
        filters = output[_field(r"dim_labels=\w+->(\w+)", rest).index("f")]
        multiplications, results = math.prod(output) // filters * math.prod(kernel), results[:1]
    elif "__cublas$" in rest:
        axes = re.findall(r"\d+", _field(r'"lhs_contracting_dimensions":\[(.*?)\]', rest))
        multiplications, results = math.prod([*shape, *(operands[0][int(axis)] for axis in axes)]), results[:1]
    elif "scatter" in line["name"] or "dynamic_update_slice" in line["name"]:  # it writes a part, in place
        return Work()
    return Work(multiplications, sum(int(bits or 8) / 8 * math.prod(_sizes(sizes)) for bits, sizes in results))


def _sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",") if size]


def _field(pattern: str, text: str) -> str:
    return re.findall(pattern, text)[0]
