"""A seeded simulation of a network that delays, duplicates and reorders buffers."""

import numpy as np
import pytest

import distbp
from distbp.runtime import pool, run, wire
from distbp.runtime.worker import Worker
from tests import oracles


class Simulation(pool.WorkerPool):
    """Real workers on one thread. Buffers linger in the network across rounds and runs."""

    def __init__(self, shards, workers, random):
        super().__init__(shards, workers)
        self.random, self.network = random, []
        self.members = [Worker(self.hosts, n, self.post) for n in range(workers)]

    def post(self, host, boundaries):
        copies = self.random.choice([1, 1, 2, 3])
        self.network += [(host, wire.encode(boundaries))] * copies

    def carry(self):
        if self.network:
            host, buffer = self.network.pop(self.random.integers(len(self.network)))
            self.members[host].deliver(wire.decode(buffer))

    def load(self, build, rows):
        for shard, host in enumerate(self.hosts):
            self.members[host].load(build, shard, rows(shard))

    def close(self, healthy=True):
        pass

    def _start(self, worker, method, *arguments):
        return method(self.members[worker], *arguments)

    def _wait(self, calls):
        return calls

    def scatter(self, method, arguments, exchange=False):
        if exchange:
            epoch = next(pool.epochs)
            for member in self.members:
                member.open_round(epoch)
            while not all(member.has_round() for member in self.members):
                self.carry()
            for member in self.members:
                member.close_round()
        return super().scatter(method, arguments)

    def run(self, lockstep, watch, until):
        epoch, before, now = next(pool.epochs), None, []
        for member in self.members:
            member.begin(epoch)
        chances = self.random.dirichlet([2, 2, 2]) * 0.85 + 0.05
        while True:
            event = self.random.choice(3, p=chances)
            if event == 0:
                self.carry()
            elif event == 1:
                self.members[self.random.integers(self.workers)].advance(self.random.random() < 0.5)
            else:  # a poll reaches one worker at a time
                now.append(self.members[len(now)].status(epoch, 0))
                if len(now) == self.workers:
                    if pool.terminated(before, now):
                        break
                    before, now = now, []
        for host, buffer in self.network:
            self.members[host].deliver(wire.decode(buffer))
        assert not any(member.advance(True) for member in self.members), "stopped with work left"
        return True


@pytest.mark.parametrize("seed", range(12))
def test_a_faulty_network_never_stops_a_run_early(seed, scatter, monkeypatch):
    random = np.random.default_rng(seed)
    shards = int(random.integers(2, 7))
    scatter(shards)
    simulation = Simulation(shards, int(random.integers(2, shards + 1)), random)
    monkeypatch.setattr(run, "ThreadPool", lambda *_: simulation)
    model = oracles.random_loopy(
        random, 24, [2] if seed % 2 else [2, 3], [2] if seed % 2 else [2, 3]
    )
    with distbp.Solver(model.graph(), method="loopy", tolerance=1e-6) as solver:
        result = solver.marginals()
        assert result.report.converged
        np.testing.assert_allclose(result.beliefs[:], oracles.plain_bp(model)[0], atol=2e-6)
        for member in simulation.members:
            for shard in member._shards.values():
                # One more undamped update, against the neighbours' present messages.
                for neighbour in shard.neighbours:
                    source = simulation.members[simulation.hosts[neighbour]]._shards[neighbour]
                    shard.absorb(neighbour, source.outgoing(shard.number, True))
                assert shard.check(1e-6).work.residual <= 1e-6
