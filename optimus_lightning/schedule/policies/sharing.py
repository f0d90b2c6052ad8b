"""Shares the encoder microbatches among the encoder pipelines of a balance group."""

from collections.abc import Iterator, Mapping, Sequence

from optimus_lightning.schedule.actions import Kind
from optimus_lightning.schedule.balancing import balance
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.merging import with_steps


class Shares:
    """An assignment of encoder microbatches to ranks, made ahead: each goes to the pipeline that is then least loaded.

    Args:
        clocks: For each rank, the seconds of work that it counts as having already.
    """

    def __init__(self, graph: Graph, clocks: Sequence[float] | None = None) -> None:
        self.graph, self.clocks = graph, list(clocks or [0.0] * graph.size)
        self.ranks: dict[int, int] = {}  # the first of each forward

    def give(self, chain: Sequence[int], stage: int | None = None) -> int:
        """Place one microbatch, from ``stage`` on if that is given, and return the first rank of its last chunk."""
        graph, clocks = self.graph, self.clocks
        tp_size = graph.tp_sizes[chain[0]]

        def busiest(ranks: list[int]) -> float:
            return max(clocks[rank + tp_rank] for rank in ranks for tp_rank in range(tp_size))

        for task, rank in zip(chain, min(self._options(chain, stage), key=busiest), strict=True):
            self.ranks[task] = rank
            for tp_rank in range(tp_size):
                clocks[rank + tp_rank] += graph.cost[task]
        return self.ranks[chain[-1]]

    def _options(self, chain: Sequence[int], stage: int | None) -> Iterator[list[int]]:
        graph = self.graph
        homes = [graph.homes[task] for task in chain]
        for first in range(0, graph.stages, len(chain)) if homes[0] is None and stage is None else (stage or 0,):
            for tp_rank in range(0, graph.tp_size, graph.tp_sizes[chain[0]]):
                stages = (first + index if home is None else home for index, home in enumerate(homes))
                yield [stage * graph.tp_size + tp_rank for stage in stages]

    def tp_ranks(self) -> dict[int, int]:
        return {task: rank % self.graph.tp_size for task, rank in self.ranks.items()}

    def around(
        self, chains: Sequence[Sequence[int]], llm: Sequence[list[int]], tp_ranks: Mapping[int, int] | None = None
    ) -> Schedule:
        """The forwards of ``chains``, in their order, before each stage's LLM tasks, and their backwards after.

        A call waits for the one before it, so all batches' first calls go first, and their backwards last.
        ``tp_ranks`` has those of the other tasks.
        """
        tasks = self.graph.tasks
        ahead: list[list[int]] = [[] for _ in llm]
        for task in (task for chain in sorted(chains, key=lambda chain: tasks[chain[0]].call) for task in chain):
            ahead[self.ranks[task] // self.graph.tp_size].append(task)
        behind = [sorted((self.graph.twin[task] for task in own), key=lambda task: -tasks[task].call) for own in ahead]
        orders = [[*first, *middle, *last] for first, middle, last in zip(ahead, llm, behind, strict=True)]
        return with_steps(self.graph, orders, {**(tp_ranks or {}), **self.tp_ranks()})


class Quotas:
    """Lets a stage take a microbatch while its load stays within the best that sharing all of them can reach.

    Without a pipeline there are no bubbles to find, so microbatches stay with their step unless its rank is too busy.

    Attributes:
        dealt: There, the stage for each microbatch, by its first task.
    """

    def __init__(self, graph: Graph, waits: Sequence[float]) -> None:
        self.graph, self.slowness = graph, graph.slowness[:: graph.tp_size]
        self._holders: dict[Kind, list[int]] = {}
        self._loads = [wait * graph.tp_size for wait in waits] or [0.0] * graph.stages
        for task, home in enumerate(graph.homes):
            if home is not None:
                self._loads[home] += graph.cost[task] * graph.tp_sizes[task]
        fixed = list(self._loads)
        chains = [chain for chain in graph.chains() if graph.homes[chain[0]] is None]
        self.dealt: dict[int, int] = {}
        if graph.pp == 1:
            sizes, firsts = list(map(graph.load, chains)), [chain[0] for chain in chains]
            owners = [graph.replica(graph.steps[graph.tasks[task].batch]) for task in firsts]
            even = (sum(fixed) + sum(sizes)) / graph.stages
            self.dealt = dict(zip(firsts, balance(sizes, owners, fixed, even, 4 * graph.latency), strict=True))
        for chain in sorted(chains, key=graph.load)[::-1]:
            self.give(chain, self._idlest(chain))
        self._target, self._loads = max(self._loads) * (1 + 1e-9), fixed

    def allows(self, chain: Sequence[int], stage: int) -> bool:
        if self.dealt:
            return self.dealt[chain[0]] == stage
        if stage not in self._holding(chain):
            return False
        return (load := self._with(chain, stage)) <= self._target or load <= self._with(chain, self._idlest(chain))

    def allowed_stages(self, chain: Sequence[int]) -> list[int]:
        return [stage for stage in self._holding(chain) if self.allows(chain, stage)]

    def give(self, chain: Sequence[int], stage: int) -> None:
        for home, task in enumerate(chain, stage):
            self._loads[home] += self.graph.load((task,)) * self.slowness[home]

    def _holding(self, chain: Sequence[int]) -> list[int]:
        graph, kind = self.graph, self.graph.tasks[chain[0]].kind
        if kind not in self._holders:
            self._holders[kind] = [stage for stage in range(graph.stages) if graph.holds(stage, chain[0])]
        return self._holders[kind]

    def _with(self, chain: Sequence[int], stage: int) -> float:
        return self._loads[stage] + self.graph.load(chain[:1]) * self.slowness[stage]

    def _idlest(self, chain: Sequence[int]) -> int:
        load, loads, slowness = self.graph.load(chain[:1]), self._loads, self.slowness
        return min(self._holding(chain), key=lambda stage: loads[stage] + load * slowness[stage])
