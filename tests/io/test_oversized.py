"""Small files that claim to be huge, and long ones made to stall a parser."""

import struct
import subprocess
import sys

import pytest

import distbp

HUGE = 10**12
PARENTS = [f"p{number}" for number in range(40)]
NAMES, LISTED = [*PARENTS, "c"], " ".join(PARENTS)
LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
CLAIMS = {
    "variables.uai": f"MARKOV {HUGE} 2 2",
    "factors.uai": f"MARKOV 1 2 {HUGE} 1 0",
    "table.uai": f"MARKOV 2 1000000 1000000 1 2 0 1 {HUGE} 1",
    "states.uai": "MARKOV 10000 " + "1000000 " * 10000 + "0",
    "a.evid": f"{HUGE} 0 0",
    "factors.fg": f"{HUGE} 1 0 2 0",
    "entries.fg": f"1 1 0 2 {HUGE} 0 1",
    "sparse.fg": "1 2 0 1 1000000 1000000 0",
    "states.bif": f"variable a {{ type discrete [ {HUGE} ] {{ x }}; }}",
    "default.bif": "".join(f"variable {name} {{ type discrete [2] {{ x, y }}; }}" for name in NAMES)
    + f"probability ( c | {LISTED} ) {{ default 1, 1; }}",
    "a.net": "".join(f'node {name} {{ states = ("x" "y"); }}' for name in NAMES)
    + f"potential ( c | {LISTED} ) {{ }}",
    "laughs.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><a>&e12;</a>',
    "entries.mtx": f"%%MatrixMarket matrix coordinate real general\n2 2 {HUGE}\n1 1 1",
    "rows.mtx": f"%%MatrixMarket matrix coordinate real symmetric\n{HUGE} {HUGE} 1\n1 1 1",
    "array.mtx": "%%MatrixMarket matrix array real general\n1000000 1000000\n1",
    "size.alist": f"{HUGE} {HUGE} 1 1 1 1",
    "degrees.alist": f"1 1 {HUGE} {HUGE} {HUGE} {HUGE} 1 1",
    "size.qc": "1000000 1000000 1 0",
    "lifting.qc": f"1 1 {HUGE} 0",
    "lifted.qc": "2 1 60000000 0 1",
    "unused.uai": "MARKOV 100 " + "1000000 " * 100 + "0",
    "zeros.fg": "1 2 0 1 20000 20000 1 0 1",
    "short.bif": "".join(f"variable {name} {{ type discrete [2] {{ x, y }}; }}" for name in NAMES)
    + "".join(f"probability ( {name} ) {{ table 1, 1; }}" for name in PARENTS)
    + f"probability ( c | {' '.join(PARENTS[:24])} ) {{ default 1, 1; }}",
    "empty.mtx": "%%MatrixMarket matrix coordinate real general\n60000000 60000000 1\n1 1 1",
    "huge.pgm": "P5 1000000 1000000 255 ",
    "large.pgm": "P5 12000 12000 255 ",
    "a.bmp": b"BM" + struct.pack("<IIIIiiHH24x", 0, 0, 54, 40, 10**6, 10**6, 1, 24),
    "a.gif": b"GIF89a" + struct.pack("<HH3xc4HBB", 1, 1, b",", 0, 0, 65535, 65535, 0, 8),
}
CHILD = """
import pathlib, resource, sys
import distbp
readers = {".mtx": distbp.gaussian.read, ".alist": distbp.ldpc.read, ".qc": distbp.ldpc.read}
readers |= dict.fromkeys((".pgm", ".bmp", ".gif"), distbp.vision.read_image)
readers[".evid"] = lambda path: distbp.read_evidence(path, distbp.FactorGraph())
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**31,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        readers.get(path.suffix, distbp.read)(path)
    except distbp.InputError:
        print(path.name)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_claims_are_refused_under_a_memory_cap(tmp_path):
    for name, content in CLAIMS.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    child = subprocess.run([sys.executable, "-c", CHILD, tmp_path], capture_output=True, text=True)
    assert sorted(child.stdout.split()) == sorted(CLAIMS), child.stderr


@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("quotes.bif", "/ ", '\\"', ""),
        ("comments.bif", "", "/* ", ""),
        ("spaces.bif", "variable", " ", ""),
        ("quotes.net", "% c\n", '\\"', ""),
        ("equals.net", "net { a ", "= ", ";"),
        ("expression.net", "net { model_data ", "= ", ";"),
        ("attributes.xml", "<!DOCTYPE a [<!ATTLIST a ", 'b CDATA "" ', ">]><a/>"),
    ],
)
def test_patterns_do_not_backtrack(tmp_path, name, start, repeated, end):
    """At this length, quadratic work takes hours."""
    (tmp_path / name).write_text(start + repeated * 1_000_000 + end)
    with pytest.raises(distbp.InputError, match=name):
        distbp.read(tmp_path / name)
