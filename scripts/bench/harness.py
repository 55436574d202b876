"""Each measurement runs in a process of its own, in the environment that it needs."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("DISTBP_DATA", ROOT.parent / "shared" / "data"))
COMMAND = Path(sys.executable).with_name("distbp")
ENVIRONMENTS = {
    "pgmax": ["pgmax==0.6.1", "jax==0.10.2"],
    "peers": [
        "PyMaxflow==1.3.2",
        "pyagrum==3.3.*",
        "hmmlearn==0.3.3",
        "gtsam==4.3.*",
        "g2opy==2.3.*",
        "pyamg==5.4.*",
        "ldpc==2.4.1",
    ],
    "fbgbp": ["fbgbp==0.2.1", "numpy==1.26.4"],
}


class Row(NamedTuple):
    work: str
    ours: str
    against: str
    result: str
    target: str


def measure(function: Callable[..., dict], *arguments: Any, peer: str | None = None) -> dict:
    """function(*arguments) in a new process; adds that process's peak memory as `bytes`."""
    with tempfile.NamedTemporaryFile("r") as answer:
        call = json.dumps([function.__module__, function.__name__, arguments, answer.name])
        subprocess.run([_python(peer), __file__, call], check=True, stdout=sys.stderr)
        return json.load(answer)


def _python(peer: str | None) -> str:
    if peer is None:
        return sys.executable
    folder = ROOT / f".venv-{peer}"
    python, mark = str(folder / "bin" / "python"), folder / "installed"
    if not (mark.exists() and mark.read_text().split() == ENVIRONMENTS[peer]):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *ENVIRONMENTS[peer]], check=True)
        mark.write_text("\n".join(ENVIRONMENTS[peer]))
    return python


def fastest(work: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    """The best time of several runs, so that warming up does not count, and that run's result."""
    best, kept = float("inf"), None
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if (seconds := time.perf_counter() - start) < best:
            best, kept = seconds, result
        del result
    return best, kept


def peak_bytes() -> int:
    # getrusage would count the parent's memory at the time of the fork.
    status = Path("/proc/self/status").read_text().split("VmHWM:")[1]
    return int(status.split()[0]) * 1024


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


def size(count: float) -> str:
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:.1f} GB"


def phases(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    return ", ".join(f"{name} {duration(s)}" for name, s in seconds.items() if s > total / 25)


def times(ratio: float) -> str:
    return f"{ratio:.3g}x" if ratio < 1000 else f"{ratio:.0f}x"


def goal(met: bool, text: str) -> str:
    return text if met else f"{text}: **missed**"


def faster(work: str, ours: dict, peer: str, theirs: dict, target: float | None) -> Row:
    """The row for two measurements that have `seconds`, and perhaps `phases` and a `note`."""

    def cell(side: dict) -> str:
        details = [phases(side.get("phases", {})), side.get("note"), size(side["bytes"])]
        return f"{duration(side['seconds'])} ({'; '.join(filter(None, details))})"

    ratio = theirs["seconds"] / ours["seconds"]
    aim = "" if target is None else goal(ratio >= target, times(target))
    return Row(work, cell(ours), f"{peer}: {cell(theirs)}", times(ratio), aim)


if __name__ == "__main__":
    module, name, given, out = json.loads(sys.argv[1])
    found = getattr(importlib.import_module(module), name)(*given)
    Path(out).write_text(json.dumps({"bytes": peak_bytes()} | found))
