"""Hugin's `.net` files, with discrete nodes. In `data` the child changes fastest."""

import itertools
import math
import re

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike
from distbp.io.networks import FAMILY, Builder, Scanner, numbers
from distbp.model.bayesian import BayesianNetwork

_TEXT = r'(?:[^"\\]++|\\(?s:.))*+'
# Only expressions hold "=", so a missing semicolon cannot hide the next attribute.
_ATTRIBUTE = rf'((model_data)\b|\w++)\s*+=((?:"{_TEXT}"|[^;"={{}}]++|(?(2)=|(?!)))*+);'
Attributes = dict[str, tuple[int, str]]  # the line and the text of each


def read(path: PathLike) -> BayesianNetwork:
    scanner, builder, tables = Scanner(path, "(?:[%#]|//).*", f'"{_TEXT}"?'), Builder(path), []
    wrapped = scanner.accept(r"class\s++\w++\s*+\{")
    while not scanner.accept(r"\}" if wrapped else r"\Z"):
        if scanner.accept(r"net\s*+\{"):
            _attributes(scanner)
        elif node := scanner.accept(r"(?:discrete\s++)?node\s++([^\s{]++)\s*+\{"):
            line, attributes = scanner.line, _attributes(scanner)
            builder.declare(node[1], _states(attributes), attributes.get("states", (line,))[0])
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
            builder.define(ids, numbers(text, size) if "data" in attributes else np.ones(size))
    return builder.finish()


def _attributes(scanner: Scanner) -> Attributes:
    """Up to the closing brace."""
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
