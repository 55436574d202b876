"""A whole method in one module: mean field for binary variables with Potts factors."""

import numpy as np

from distbp.methods.base import ShardedMethod
from distbp.runtime.shard import Work
from distbp.sharding.shard import DiscreteShard


class MeanFieldShard(DiscreteShard):
    """`shared` has, for each slot, the mean spin m of its variable: h = u + sum of w m."""

    def prepare(self, unary, warm):
        self.variables = self.layout.order[self.structure.slot_positions()]
        self.weights = np.zeros(len(self.variables))
        for group in self.structure.factors:
            self.weights[self.structure.slots_of(group)] = group.parameters[group.rows]
        self.unary, self.warm = unary[1::2] - unary[::2], warm and self.shared is not None
        if not self.warm:
            self.shared = np.zeros(len(self.variables))

    def step(self):
        own = slice(self.structure.slots)
        pulls = self.weights[own] * self.shared[self.layout.partner[own]]
        fields = self.unary + np.bincount(self.variables[own], pulls, len(self.unary))
        self.spins = np.tanh(fields / 2)
        self.change = np.abs(self.spins[self.variables[own]] - self.shared[own]).max(initial=0)
        self.shared[own] = self.spins[self.variables[own]]
        return True

    def work(self):
        return Work(self.change)

    def state(self):
        return [self.shared]

    def beliefs(self):
        return np.column_stack((1 - self.spins, 1 + self.spins)).ravel() / 2


class MeanField(ShardedMethod):
    name, tasks, arity, shard_class = "toy", ("marginals",), 2, MeanFieldShard
