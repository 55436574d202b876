"""XMLBIF. In a table the variable itself changes fastest, and before it the last one GIVEN."""

import codecs
import itertools
import math
import re
from xml.parsers import expat

from distbp.errors import InputError
from distbp.io.files import PathLike, read_bytes
from distbp.io.networks import Builder, numbers
from distbp.model.bayesian import BayesianNetwork

_RECORDS = ("VARIABLE", "DEFINITION", "PROBABILITY")
_CHILDREN = ("NAME", "OUTCOME", "VALUE", "FOR", "GIVEN", "TABLE")
# The parser goes through all declared attributes at every element. XMLBIF itself declares two.
_MAX_ATTRIBUTES = 100
Record = tuple[str, int, dict[str, list[tuple[str, int]]]]  # tag, line, children with lines


def read(path: PathLike) -> BayesianNetwork:
    source = read_bytes(path)
    builder, records = Builder(path, len(source)), _records(path, _well_formed(source))
    for tag, line, children in sorted(records, key=lambda record: record[0] != "VARIABLE"):
        texts = {name: [text for text, _ in children.get(name, ())] for name in _CHILDREN}
        for name in ("NAME",) if tag == "VARIABLE" else ("FOR", "TABLE"):
            if len(texts[name]) != 1:
                raise InputError(f"{path}:{line}: a {tag} needs one {name}")
        if tag == "VARIABLE":
            builder.declare(texts["NAME"][0], texts["OUTCOME"] + texts["VALUE"], line)
            continue
        with builder.at(line):
            ids, states = builder.family(texts["FOR"][0], texts["GIVEN"])
        with builder.at(children["TABLE"][0][1]):
            builder.define(ids, numbers(texts["TABLE"][0], math.prod(map(len, states))))
    return builder.finish()


def _well_formed(source: bytes) -> bytes | str:
    """Return the file without flaws that change no meaning, and as text if it is UTF-8."""
    source = source.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return source
    if not source.isascii():  # a comment may hold any byte
        source = re.sub(
            rb"(?s)<!\[CDATA\[.*?(?:]]>|\Z)|(<!--.*?(?:-->|\Z))",
            lambda found: re.sub(rb"[\x80-\xff]", b" ", found[0]) if found[1] else found[0],
            source,
        )
    if b"<PROPERTY>software aGrUM" in source:  # pyAgrum does not escape labels such as <5
        source = re.sub(rb"&(?!#?\w+;)", b"&amp;", source)
        source = re.sub(rb"<(?![A-Za-z/!?])", b"&lt;", source)
    # A declaration must come first, so blank lines before it move behind it.
    blank = source[: len(source) - len(source.lstrip())]
    source = source.lstrip().replace(b">", b">" + blank, 1)
    try:
        return source.decode()
    except UnicodeDecodeError:
        return source  # the parser decodes it as it declares


def _records(path: PathLike, source: bytes | str) -> list[Record]:
    parser, records, text = expat.ParserCreate(), list[Record](), list[str]()
    stack, declared = list[Record](), itertools.count(1)

    def refuse(reason: str) -> None:
        raise InputError(f"{path}:{parser.CurrentLineNumber}: {reason}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        stack.append((tag.upper(), parser.CurrentLineNumber, {}))
        text.clear()
        if stack[-1][0] in _RECORDS:
            records.append(stack[-1])
            for name, value in attributes.items():
                check_type(name, value)

    def end(_: str) -> None:
        (tag, line, _children), content = stack.pop(), "".join(text).strip()
        text.clear()
        if stack and stack[-1][0] in _RECORDS:
            check_type(tag, content)
            stack[-1][2].setdefault(tag, []).append((content, line))

    def check_type(name: str, value: str) -> None:
        if name.upper() == "TYPE" and value.lower() in ("decision", "utility"):
            refuse("decision and utility nodes do not belong in a Bayesian network")

    def declare_attribute(*_: object) -> None:
        if next(declared) > _MAX_ATTRIBUTES:
            refuse(f"more than {_MAX_ATTRIBUTES} attributes are declared")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = text.append, True
    parser.CommentHandler = lambda _: text.append(" ")
    parser.EntityDeclHandler = lambda *_: refuse("entity declarations are not accepted")
    parser.SkippedEntityHandler = lambda name, _: refuse(f"the entity &{name}; is not defined")
    parser.AttlistDeclHandler, parser.specified_attributes = declare_attribute, True
    try:
        parser.Parse(source, True)
    except expat.ExpatError as error:
        hint = "; is the file in the encoding that it declares?" * isinstance(source, bytes)
        raise InputError(f"{path}:{error.lineno}: {expat.ErrorString(error.code)}{hint}") from None
    except InputError:
        raise
    except (LookupError, ValueError) as error:  # the declared encoding
        raise InputError(f"{path}:1: {error}; save the file as UTF-8") from None
    return records
