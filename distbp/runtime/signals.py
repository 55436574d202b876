"""Signals that ask a process to end."""

import math
import signal
import sys
import threading
import time
from typing import Any

_REPEAT = 2.0  # seconds: `timeout` and a closing terminal each send their signal twice at once


def exit_on_signals() -> list[signal.Signals]:
    """Make SIGTERM and SIGHUP raise `SystemExit`, so that they clean up as Ctrl-C does.

    A signal that the program handles or ignores is left alone. Returns those that were changed.
    """
    last = -math.inf

    def leave(number: int, _: Any) -> None:
        nonlocal last
        if time.monotonic() > last + _REPEAT:
            last = time.monotonic()
            sys.exit(128 + number)

    if threading.current_thread() is not threading.main_thread():
        return []
    changed = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in changed:
        signal.signal(number, leave)
    return changed
