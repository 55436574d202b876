"""Hugin's `.net` files, with discrete nodes. In `data` the child changes fastest."""

import math

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike
from distbp.io.networks import Builder, Scanner, numbers, words
from distbp.model.bayesian import BayesianNetwork

_ATTRIBUTE = r'(\w++)\s*=((?:"(?:[^"\\]|\\.)*+"|[^;"={}]++|==?(?=[^;\n]*+;))*+);'


def read(path: PathLike) -> BayesianNetwork:
    scanner, builder, tables = Scanner(path, "%.*"), Builder(path), []
    wrapped = scanner.accept(r"class\s+\w+\s*\{")
    while not scanner.accept(r"\}\s*\Z" if wrapped else r"\Z"):
        if scanner.accept(r"net\s*\{"):
            _attributes(scanner)
        elif node := scanner.accept(r"(?:discrete\s+)?node\s+([^\s{]+)\s*\{"):
            line, text = _attributes(scanner).get("states", (scanner.line, ""))
            labels = words(text.strip().removeprefix("(").removesuffix(")"))
            states = labels if any(labels) else list(map(str, range(len(labels))))
            builder.declare(node[1], states, line)
        elif not (wrapped and scanner.accept(_ATTRIBUTE)):
            head = scanner.expect(
                r"potential\s*\(([^)]++)\)\s*\{", "a discrete node or a potential"
            )
            tables.append((scanner.line, words(head[1].replace("|", " ")), _attributes(scanner)))
    for line, names, attributes in tables:
        with builder.at(line):
            ids, families = builder.family(names[0] if names else "", names[1:])
            if "data" not in attributes and "model_data" in attributes:
                raise InputError("this table is given by expressions; have Hugin generate its data")
        size = math.prod(map(len, families))
        line, text = attributes.get("data", (line, ""))
        with builder.at(line):
            builder.define(ids, numbers(text, size) if "data" in attributes else np.ones(size))
    return builder.finish()


def _attributes(scanner: Scanner) -> dict[str, tuple[int, str]]:
    """Up to the closing brace: the line and the text of each."""
    attributes = {}
    while not scanner.accept(r"\}"):
        found = scanner.expect(_ATTRIBUTE, "name = value; or }")
        attributes[found[1].lower()] = (scanner.line, found[2])
    return attributes
