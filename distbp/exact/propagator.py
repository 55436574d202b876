"""The arrays of one compiled tree, and the threads that work on its large cliques."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from distbp.exact import propagation as kernels
from distbp.exact.layout import Layout
from distbp.exact.propagation import COLLECT, CONTRACT, FINISH, PREPARE, QUERY, SPARE
from distbp.exact.trees import CliqueTree, group_by
from distbp.kernels import contraction, rows
from distbp.model import flat
from distbp.model.groups import put_padded
from distbp.model.potentials import LogTable
from distbp.runtime.team import cores

_LARGE = 60_000  # entries from which a clique is worth sharing between threads
_MOST_THREADS = 8


class Propagator:
    def __init__(self, layout: Layout, tree: CliqueTree, workers: int | None) -> None:
        self.layout, self.tree = layout, tree
        self.variables = layout.free[tree.order]  # by rank
        self.rank = np.full(len(layout.states), -1)
        self.rank[self.variables] = np.arange(len(self.variables))
        states, cliques = layout.states[self.variables], len(tree.parent)
        self._residuals, separators = np.rint(np.exp(tree.sums(layout.log_sizes))).astype(np.int64)
        sizes = self._residuals * separators

        scopes, logs, shifts = self._read_factors()
        member_rank = self.rank[scopes.variable]
        # A factor belongs to the clique that eliminates the first of its variables.
        lowest = _reduce(np.minimum, member_rank % (len(states) + 1), scopes.member_start)
        self._homes = np.append(tree.owners(), -1)[lowest]
        places = logs.row_start[logs.row] + shifts
        for factor in np.flatnonzero((self._homes < 0) & (logs.values[places] == -np.inf))[:1]:
            raise layout.graph.contradiction(scopes.variable[scopes.member_start[factor]])
        self._constant += logs.values[places[self._homes < 0]].sum()
        lows = _reduce(np.minimum, np.where(logs.values > -np.inf, logs.values, 0), logs.row_start)
        factor_low = np.bincount(self._homes + 1, lows[logs.row], cliques + 1)[1:].astype(float)
        table_start = 2 * len(logs.values) + flat.starts(
            np.concatenate((states, separators, separators, states))
        )
        self.plan = kernels.Plan(
            tree,
            states,
            *tree.children(),
            *group_by(self._homes, cliques),
            scopes.member_start,
            member_rank,
            scopes.stride,
            logs.row_start[logs.row],
            shifts,
            len(logs.values),
            factor_low,
            table_start,
        )
        self._scopes = scopes
        pool = np.empty(table_start[-1] + SPARE + 8)
        np.exp(logs.values, out=pool[: len(logs.values)])
        pool[len(logs.values) : table_start[0]] = logs.values
        self.state = kernels.State(
            pool,
            np.zeros(len(table_start), bool),
            low=np.zeros(len(table_start)),
            high=np.zeros(len(table_start)),
            flat=np.zeros(len(states), bool),
            maximising=np.zeros(cliques, bool),
            modes=np.zeros(cliques, np.int64),
            belief_start=np.empty(0, np.int64),
            query=np.empty(0, np.int64),
        )
        threads = min(workers or cores(), _MOST_THREADS)
        self._large = np.flatnonzero(sizes >= _LARGE).tolist() if threads > 1 else []
        self._operands = [self._new_operands(sizes) for _ in range(threads if self._large else 1)]

    @property
    def threads(self) -> int:
        return len(self._operands)

    def collect(
        self, unary: np.ndarray, maximising: np.ndarray | bool = False, extra: int = 0
    ) -> float:
        """The pass up: returns the log of the total. Later steps may use `extra` entries."""
        layout, plan = self.layout, self.plan
        if (size := plan.table_start[-1] + SPARE + extra + 8) > len(self.state.pool):
            pool = np.empty(size)
            pool[: plan.table_start[0]] = self.state.pool[: plan.table_start[0]]
            self.state = self.state._replace(pool=pool)
        self.state.maximising[:] = maximising
        fixed = unary[layout.offsets[layout.fixed] + layout.fixed_states[layout.fixed]]
        for variable in layout.fixed[fixed == -np.inf][:1]:
            raise layout.graph.contradiction(variable)
        scale, rank = kernels.load_unaries(plan, self.state, unary, layout.offsets[self.variables])
        if rank >= 0:
            raise layout.graph.contradiction(self.variables[rank])
        return float(self._constant + fixed.sum() + scale + self._pass(COLLECT, self.state))

    def distribute(self, task: int) -> np.ndarray:
        """The pass down: returns the per-state column of marginals."""
        self._pass(task, self.state)
        return self._marginals()

    @property
    def factor_sizes(self) -> np.ndarray:
        firsts = self._scopes.member_start[:-1]
        return self._scopes.stride[firsts] * self.layout.states[self._scopes.variable[firsts]]

    def distribute_to_factors(self, task: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Also the beliefs of the layout's groups. Needs the sum of `factor_sizes` as extra."""
        sizes, origin = self.factor_sizes, self.plan.table_start[-1] + SPARE
        starts = flat.starts(sizes)
        beliefs = self.state.pool[origin : origin + starts[-1]]
        state = self.state._replace(belief_start=origin + starts)
        everything = PREPARE | CONTRACT | FINISH
        kernels.visit(
            self.plan, state, self._operands[0], 0, len(self.tree.parent), task, everything, 0, 1
        )
        in_logs = np.append(state.modes != contraction.PROBABILITIES, False)[self._homes]
        beliefs[(self._homes < 0).repeat(sizes)] = 0
        beliefs[(starts[:-1] + self.plan.factor_shift)[self._homes < 0]] = 1
        kernels.normalise_rows(beliefs, starts, in_logs)
        return self._marginals(), self._by_group(beliefs, starts)

    def table(self, clique: int, ranks: np.ndarray) -> np.ndarray:
        """The joint of ranks of one clique: of a root after collecting, else after both passes."""
        state = self.state._replace(query=ranks)
        everything = PREPARE | CONTRACT | FINISH
        kernels.visit(
            self.plan, state, self._operands[0], clique, clique + 1, QUERY, everything, 0, 1
        )
        shape, origin = self.plan.states[ranks], self.plan.table_start[-1] + SPARE
        values = state.pool[origin : origin + shape.prod()]
        kernels.normalise(values, state.modes[clique] != contraction.PROBABILITIES)
        return values.reshape(shape).copy()

    @property
    def largest_residual(self) -> int:
        """The extra entries that `descend` needs."""
        return int(self._residuals.max(initial=0))

    def descend(self, uniform: np.ndarray | None = None) -> np.ndarray:
        """(columns, variables): a draw for each column of `uniform`, or else the best states."""
        columns = 1 if uniform is None else uniform.shape[1]
        chosen = np.zeros((len(self.variables), columns), np.int64)
        numbers = np.empty((0, 0)) if uniform is None else uniform
        kernels.descend(self.plan, self.state, self._operands[0], numbers, chosen)
        states = np.tile(self.layout.fixed_states, (columns, 1))
        states[:, self.variables] = chosen.T
        return states

    def _read_factors(self) -> tuple[flat.Scopes, flat.Parameters, np.ndarray]:
        """Dense tables with a largest log of 0, and where the fixed states lead in each."""
        layout, dense = self.layout, []
        for group in layout.groups:
            dense += [group] if group.kind is LogTable else group.as_tables(layout.offsets)
        scopes = (
            layout.scopes if len(dense) == len(layout.groups) else flat.scopes(dense, layout.states)
        )
        logs = flat.parameters(dense)
        tops = _reduce(np.maximum, logs.values, logs.row_start)
        tops[tops == -np.inf] = 0
        logs.values[:] -= tops.repeat(np.diff(logs.row_start))
        self._constant = layout.graph.log_constant + tops[logs.row].sum()
        steps = scopes.stride * layout.fixed_states[scopes.variable]
        return scopes, logs, _reduce(np.add, steps, scopes.member_start)

    def _by_group(self, beliefs: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        layout, found, factor = self.layout, [], 0
        for group in layout.groups:
            joint = np.zeros((len(group), *group.shape(layout.offsets)))
            for part in group.shape_rows(layout.states):
                shape = layout.states[group.scopes[part[0]]]
                values = beliefs[starts[factor] : starts[factor + len(part)]]
                put_padded(joint, part, values.reshape(-1, *shape))
                factor += len(part)
            found.append(joint)
        return found

    def _marginals(self) -> np.ndarray:
        layout, values = self.layout, np.zeros(len(self.layout.unary))
        start = self.plan.table_start[-1 - len(self.variables)]
        packed = self.state.pool[start : self.plan.table_start[-1]]
        rows.add_rows(values, layout.offsets, self.variables.astype(np.uint32), packed)
        values[layout.offsets[layout.fixed] + layout.fixed_states[layout.fixed]] = 1
        return values

    def _new_operands(self, sizes: np.ndarray) -> kernels.Operands:
        plan, tree = self.plan, self.tree
        counts = 2 * np.diff(plan.factor_start + plan.child_start + tree.residual_start) + 2
        block = max(contraction.BLOCK, contraction.SMALL_BLOCK * plan.states.max(initial=0))
        room = (counts * np.minimum(sizes, block)).max(initial=0)
        operands = counts.max(initial=0)
        axes = np.diff(tree.residual_start + tree.separator_start).max(initial=0)
        work = contraction.Work(
            sizes=np.zeros(axes, np.int64),
            counter=np.zeros(axes, np.int64),
            strides=np.zeros((operands, axes), np.int64),
            base=np.zeros(operands, np.int64),
            run=np.zeros(operands, np.int64),
            moving=np.zeros(operands, bool),
            offsets=np.empty(room, np.uint32),
            blocks=np.empty(room),
        )
        return kernels.Operands(work, np.zeros(axes, np.int64), *np.zeros((2, operands), np.int64))

    def _pass(self, task: int, state: kernels.State) -> float:
        """Runs of small cliques go in one call; each large one is shared between the threads."""

        def visit(first: int, last: int, stages: int, parts: int = 1, part: int = 0) -> float:
            scale, failed = kernels.visit(
                self.plan, state, self._operands[part], first, last, task, stages, part, parts
            )
            if failed >= 0:
                raise self.layout.graph.contradiction(
                    self.variables[self.tree.residual_start[failed]]
                )
            return scale

        bounds = sorted({0, len(self.tree.parent), *self._large, *(c + 1 for c in self._large)})
        spans, large, total = list(itertools.pairwise(bounds)), set(self._large), 0.0
        with ThreadPoolExecutor(self.threads) as helpers:
            for span in spans if task == COLLECT else reversed(spans):
                if span[0] not in large:
                    total += visit(*span, PREPARE | CONTRACT | FINISH)
                    continue
                visit(*span, PREPARE, self.threads)
                others = [
                    helpers.submit(visit, *span, CONTRACT, self.threads, part)
                    for part in range(1, self.threads)
                ]
                visit(*span, CONTRACT, self.threads)
                for other in others:
                    other.result()
                total += visit(*span, FINISH, self.threads)
        return total


def _reduce(operation: np.ufunc, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Over each of consecutive runs, none of them empty."""
    return operation.reduceat(values, starts[:-1]) if len(values) else values
