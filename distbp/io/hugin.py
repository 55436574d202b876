"""Hugin's `.net` files, with discrete nodes. In `data` the child changes fastest."""

import itertools
import math
import re

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike, read_chunks
from distbp.io.networks import FAMILY, INTERVAL, Builder, Scanner, numbers
from distbp.model.bayesian import BayesianNetwork

_TEXT = r'(?:[^"\\]++|\\(?s:.))*+'
# Only expressions hold "=", so a missing semicolon cannot hide the next attribute.
_ATTRIBUTE = rf'((model_data)\b|\w++)\s*+=((?:"{_TEXT}"|[^;"={{}}]++|(?(2)=|(?!)))*+);'
# pyAgrum writes labels such as [0;1.5[ or 50% without quotes.
_BARE_STATES = r'(?m)(?<=states = \()((?:(?!states = )[^"\n])*) (?=\);[ \t]*$)'
Attributes = dict[str, tuple[int, str]]  # the line and the text of each


def read(path: PathLike) -> BayesianNetwork:
    text = "".join(read_chunks(path))
    if bare := 'software = "aGrUM' in text:
        text = re.sub(_BARE_STATES, _quoted, text)
    scanner = Scanner(path, text, "(?:[%#]|//).*", f'"{_TEXT}"?')
    builder, tables = Builder(path, len(scanner.text)), []
    wrapped = scanner.accept(r"class\s++\w++\s*+\{")
    while not scanner.accept(r"\}" if wrapped else r"\Z"):
        if scanner.accept(r"net\s*+\{"):
            _attributes(scanner)
        elif node := scanner.accept(r"(?:discrete\s++)?node\s++([^\n{};=]++)\s*+\{"):
            line, attributes = scanner.line, _attributes(scanner)
            name = " ".join(node[1].split())
            builder.declare(name, _states(attributes), attributes.get("states", (line,))[0])
        elif not (wrapped and scanner.accept(_ATTRIBUTE)):
            head = scanner.expect(f"potential{FAMILY}", "a discrete node or a potential")
            tables.append((scanner.line, head[1], _attributes(scanner)))
    scanner.expect(r"\Z", "nothing after the class")
    for line, heading, attributes in tables:
        with builder.at(line):
            ids, families = builder.family(*builder.heading(heading, bar=True))
            if "data" not in attributes and "model_data" in attributes:
                raise InputError("this table is given by expressions; have Hugin generate its data")
        size = math.prod(map(len, families))
        line, text = attributes.get("data", (line, ""))
        with builder.at(line):
            values = numbers(text, size) if "data" in attributes else np.ones(size)
            if bare and len(values) < size:
                raise InputError(
                    f"this table needs {size} numbers; found {len(values)}. pyAgrum leaves out the "
                    "quotes that a state with spaces needs: add them, or save it as .bifxml"
                )
            builder.define(ids, values)
    return builder.finish()


def _quoted(states: re.Match[str]) -> str:
    labels = re.findall(rf"(?:{INTERVAL}(?!\w)|\S)++", states[1].replace("\\", "\\\\"))
    return " ".join(f'"{label}"' for label in labels)


def _attributes(scanner: Scanner) -> Attributes:
    """Read and return the attributes up to the closing brace."""
    attributes = Attributes()
    while not scanner.accept(r"\}"):
        found = scanner.expect(_ATTRIBUTE, "name = value; or }")
        name = found[1].lower()
        if name in attributes and name in ("data", "states"):
            raise scanner.error(f"{name} is given twice")
        attributes[name] = (scanner.line, found[3])
    return attributes


def _states(attributes: Attributes) -> list[str]:
    """States without labels go by their values, so that observing 1 means the value 1."""

    def listed(name: str) -> list[str]:
        _, text = attributes.get(name, (0, ""))
        found = re.findall(rf'"({_TEXT})"|([^\s,()"]+)', text)
        return [bare or quoted.replace('\\"', '"').replace("\\\\", "\\") for quoted, bare in found]

    labels, values, subtype = listed("states"), listed("state_values"), listed("subtype")
    if any(labels):
        return labels
    if subtype == ["interval"]:
        values = [f"{low}-{high}" for low, high in itertools.pairwise(values)]
    elif subtype == ["boolean"]:
        values = ["false", "true"]
    return values if len(labels) in (0, len(values)) else list(map(str, range(len(labels))))
