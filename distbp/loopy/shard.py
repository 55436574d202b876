"""One shard of a loopy run: its messages, its schedule and its boundary."""

import dataclasses
import math
import time
from typing import Any

import numpy as np

from distbp.errors import ContradictionError
from distbp.io.checkpoints import Checkpointed
from distbp.kernels import rows, sweep
from distbp.kernels.simd import MAX_LANES
from distbp.loopy import arithmetic
from distbp.loopy.arithmetic import Arithmetic
from distbp.loopy.damping import Damper, Probe
from distbp.loopy.decoding import Decoder
from distbp.loopy.forms import BinaryForm, Form, VectorForm
from distbp.loopy.fragments import Fragments
from distbp.loopy.pieces import Piece, PieceGroup
from distbp.loopy.structure import Structure
from distbp.loopy.uniqueness import DistanceBounds
from distbp.runtime.worker import Progress

_PRIORITY_SHARE = 8  # the priority schedule takes the top 1 / 8 of the pending blocks at a time
_PROBED_BLOCKS = 8
_WARM_FLOOR = -10.0  # the log of the smallest message entry that a warm start keeps


@dataclasses.dataclass(frozen=True)
class Settings:
    """How one solve runs."""

    arithmetic: Arithmetic
    schedule: str
    threshold: float  # blocks pending below this rest
    damping: float | None
    allowed: int  # iterations
    time_limit: float | None
    forest: bool  # messages on a forest cannot oscillate
    warm: bool


@dataclasses.dataclass(frozen=True)
class Check:
    """One shard's account of a checking round."""

    progress: Progress  # with the true residual
    log_z: float
    damping: float
    spent: str | None  # why the shard will do no more work, though it has some


class LocalContradiction(ContradictionError):
    """Carries (shard, local id) in place of the variable, which only the driver can name."""

    def __init__(self, shard: int, local: int) -> None:
        super().__init__(local)
        self.args = (shard, local)


class LoopyShard(Checkpointed):
    def __init__(self, number: int, piece: Piece) -> None:
        self._number = number
        self._structure = Structure(piece)
        self._layout = self._structure.layout
        self.neighbours = list(self._structure.links)
        blocks = np.arange(self._structure.blocks, dtype=np.uint32)
        self._sweeps = (blocks[::-1].copy(), blocks)  # by direction: the leaves speak first
        self._form: Form | None = None
        self._state: Any = None
        self._stale = False  # whether the form has older potentials
        self._distances: DistanceBounds | None = None  # while set, rounds exchange these

    def profile(self) -> arithmetic.Profile:
        return arithmetic.profile(self._structure)

    def renew(self, groups: list[PieceGroup]) -> arithmetic.Profile:
        """Take other potentials for the same factors."""
        self._structure.factors = [
            dataclasses.replace(old, kind=new.kind, parameters=new.parameters, rows=new.rows)
            for old, new in zip(self._structure.factors, groups, strict=True)
        ]
        self._stale = True
        return self.profile()

    def prepare(self, settings: Settings, unary: np.ndarray) -> None:
        """Get ready to solve with these log unaries, from the last messages if warm."""
        warm, self._distances = settings.warm, None
        if self._form is None or self._stale or self._form.arithmetic != settings.arithmetic:
            warm = (
                warm and self._form is not None and self._form.arithmetic.like(settings.arithmetic)
            )
            messages = self._state.messages if warm else None
            self._form = self._state = None  # free the old arrays first
            self._form, self._stale = self._new_form(settings.arithmetic), False
            if warm:
                self._form.state.messages[:] = messages
        self._algebra, self._state = self._form.algebra, self._form.state
        self._log_scale, impossible = self._form.set_unary(np.require(unary, requirements="W"))
        if impossible >= 0:
            raise LocalContradiction(self._number, impossible)
        self._cold = not warm
        if not warm:
            self._form.start_messages()
            self._form.reset_ghosts()
        elif self._algebra.logarithmic:
            # Zeros, exact or nearly, can keep each other alive in a loop after their cause is gone.
            np.maximum(self._state.messages, _WARM_FLOOR, out=self._state.messages)

        self._settings, self._threshold = settings, settings.threshold
        self._pending = np.full(len(self._layout.block_chunk) - 1, np.inf)
        self._own_pending = self._pending[: self._structure.blocks]
        self._untold = np.zeros(self._structure.blocks)
        self._damper = Damper(settings.damping, self._new_probe)
        self._updates = self._steps = 0
        self._residual = self._window_residual = 0.0
        self._deadline: float | None = None

    def _new_form(self, chosen: Arithmetic) -> Form:
        form = (BinaryForm if chosen.binary else VectorForm)(self._structure, chosen)
        self._block_message = form.message_start[self._layout.block_chunk]
        self._exports = {}
        for neighbour, link in self._structure.links.items():
            starts, widths, _ = form.locate(link.exports)
            self._exports[neighbour] = (starts, widths, int(widths.sum()))
        return form

    @property
    def _messages(self) -> np.ndarray:
        return self._state.messages

    def progress(self) -> Progress:
        return Progress(self._residual, self._updates, self._structure.slots)

    def step(self) -> bool:
        """Do one sweep's work or less; False if there is none to do."""
        if self._deadline is None:
            self._deadline = time.monotonic() + (self._settings.time_limit or math.inf)
        if self._spent() or self._own_pending.max(initial=0) <= self._threshold:
            return False
        forward = self._steps % 2 == 1
        blocks = self._sweeps[forward]
        state, threshold = self._state, self._threshold
        if self._settings.schedule == "synchronous":
            state, threshold = state._replace(previous=state.messages.copy()), -1.0
        elif self._settings.schedule == "priority":
            blocks = self._most_pending(blocks)
        updates, self._residual, _ = self._sweep(state, blocks, forward, threshold, False)
        if self._settings.schedule == "synchronous":
            self._own_pending[:] = self._residual
        if self._residual <= self._threshold:
            self._untold[:] = 0  # or rounding errors would add up and wake the blocks for ever
        self._updates += updates
        self._steps += 1
        self._observe()
        return True

    def outgoing(self, neighbour: int, always: bool) -> np.ndarray | None:
        if self._distances:
            return self._distances.outgoing(neighbour)
        waiting = self._pending[self._structure.links[neighbour].blocks]
        if not always and waiting.max() <= self._threshold:
            return None
        waiting[:] = 0
        starts, widths, size = self._exports[neighbour]
        values = np.empty(size + MAX_LANES, self._algebra.dtype)
        values[size:] = 0
        rows.take_spans(self._state.messages, starts, widths, values)
        return values

    def absorb(self, neighbour: int, values: np.ndarray) -> None:
        if self._distances:
            return self._distances.absorb(neighbour, values)
        blocks = self._structure.links[neighbour].blocks
        values = values.view()
        values.flags.writeable = False  # as in Arrow buffers: one compiled variant serves both
        ghosts = (self._block_message, self._pending, blocks.start, blocks.stop, values)
        sweep.absorb(self._algebra, self._layout, self._state.messages, *ghosts)

    # Rounds

    def check(self, threshold: float) -> Check:
        """Measure the true residual and form the beliefs; later steps use `threshold`."""
        _, residual, log_z = self._sweep(self._state, self._sweeps[True], True, -1.0, True)
        self._pending[self._structure.blocks :] = 0
        self._residual, self._threshold = residual, threshold
        log_z += self._log_scale + self._ready.log_scale
        return Check(self.progress(), log_z, self._damper.damping, self._spent())

    def log_z_bounds(self) -> tuple[float, float]:
        low, high = self._ready.log_z_bounds()
        scale = self._log_scale + self._ready.log_scale
        return low + scale, high + scale

    def begin_distances(self) -> None:
        self._distances = DistanceBounds(self._structure)

    def tighten_distances(self) -> float:
        assert self._distances is not None
        return self._distances.tighten()

    def allow(self, iterations: int) -> None:
        self._settings = dataclasses.replace(self._settings, allowed=iterations)

    def beliefs(self) -> np.ndarray:
        return self._ready.beliefs()

    def log_messages(self) -> dict[int, np.ndarray]:
        """By group, what the variables send to the factors."""
        return {f.number: self._ready.log_messages(f) for f in self._structure.factors}

    def begin_decoding(self) -> Fragments:
        self._decoder = Decoder(self._ready)
        return self._decoder.fragments

    def plan_decoding(self, turns: np.ndarray, entries: np.ndarray) -> None:
        self._decoder.plan(turns, entries)

    def decode(self, turn: int) -> None:
        self._decoder.decode(turn)

    def end_decoding(self) -> np.ndarray:
        decoder = self._decoder
        del self._decoder
        return decoder.finish()

    @property
    def _ready(self) -> Form:
        assert self._form is not None
        return self._form

    def _budget(self) -> int:
        return self._settings.allowed * self._structure.slots - self._updates

    def _spent(self) -> str | None:
        if self._damper.stalled:
            return "stalled"
        if self._structure.slots and self._budget() <= 0:
            return "iteration limit"
        return "time limit" if time.monotonic() > (self._deadline or math.inf) else None

    def _sweep(
        self, state: sweep.State, blocks: np.ndarray, forward: bool, threshold: float, check: bool
    ) -> tuple[int, float, float]:
        budget = 2**62 if check else min(max(self._budget(), 1), 2**62)
        how = (forward, threshold, budget, self._damper.damping, check)
        *outcome, failed = sweep.sweep(
            self._algebra, self._layout, state, self._pending, self._untold, blocks, *how
        )
        if failed >= 0:
            raise LocalContradiction(self._number, int(self._layout.order[failed]))
        return outcome[0], outcome[1], outcome[2]

    def _most_pending(self, blocks: np.ndarray) -> np.ndarray:
        waiting = blocks[self._own_pending[blocks] > self._threshold]
        ranked = waiting[np.argsort(-self._own_pending[waiting], kind="stable")]
        return ranked[: math.ceil(len(ranked) / _PRIORITY_SHARE)]

    def _observe(self) -> None:
        """Show the damper each sweep, or the steps of the priority schedule that amount to one."""
        self._window_residual = max(self._window_residual, self._residual)
        if self._settings.schedule == "priority" and self._steps % _PRIORITY_SHARE:
            return
        if not self._settings.forest:
            self._damper.observe(self._window_residual)
        self._window_residual = 0.0

    def _new_probe(self) -> Probe:
        busiest = np.argsort(-self._own_pending, kind="stable")[:_PROBED_BLOCKS]
        entries = np.concatenate([np.arange(*self._block_message[b : b + 2]) for b in busiest])
        entries = entries[:: 1 + len(entries) // 4096 * 2]
        form = self._ready
        return lambda: np.maximum(form.logarithms(form.state.messages[entries]), -700)
