"""A rule for the list scheduler: a stage that is free takes the best task that is ready.

Step tasks come first, and then those on a batch's way to its loss and back. Encoder microbatches that any stage can
run, their backwards and slices of weight gradients fill the time in which none is ready.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Chain, Graph, Schedule
from optimus_lightning.schedule.list_scheduler import ListScheduler
from optimus_lightning.schedule.placement import FIRST, STEP
from optimus_lightning.schedule.policies.memory import MemoryBudget, deep_budget
from optimus_lightning.schedule.policies.sharing import Quotas

_SLICES = 4  # of one backward's weight gradients, at most
_WORTH_SPLITTING = 0.05  # of a backward
_FIT = 0.7  # the share of a task that must be over when a task on the critical path arrives

_ARRIVAL, _CHOICE = range(2)  # kinds of event

_Heap = list[tuple[float, int]]


class Rules(NamedTuple):
    """What steers the list scheduler.

    Attributes:
        order: The batches, oldest first. An older one is never left without memory by a younger one.
        split: Whether backwards put off their weight gradients.
        priority: For each task, with the lowest first. Forwards and backwards then take turns, as in 1F1B. By default
            the oldest batch goes first.
        waits: For each stage, the seconds that it is expected to idle, which count as load when encoders are shared.
    """

    order: Sequence[int]
    memory_budget: MemoryBudget
    split: bool = False
    priority: Sequence[float] | None = None
    waits: Sequence[float] = ()


class _Stage:
    """One stage's queues of ready tasks, and its memory."""

    def __init__(self, count: int) -> None:
        self.free_at = 0.0
        self.eager: _Heap = []  # step tasks and embeddings, which keep nothing and hold up a whole batch
        self.ready: tuple[_Heap, _Heap] = ([], [])  # forwards and backwards
        self.oldest: _Heap = []  # the forwards again, where priorities are not by age
        self.fillers: tuple[_Heap, _Heap] = ([], [])
        self.slices: tuple[deque[int], deque[int]] = (deque(), deque())  # of tasks with a stage, and of others
        self.kept = [0.0, 0.0]  # activations, likewise
        self.wanted = [0.0] * count  # what each batch will yet keep here
        self.served = 0  # the oldest batches, which want nothing more
        self.went_forward = False
        self.tp_rank = 0


class CriticalPath:
    """The forwards of a step's first ``batches``, for which the stages are kept free.

    Until such a batch has its loss, no backward can run and no memory is freed, so whatever delays it stalls every
    stage. This predicts when the first row of each reaches each stage, on its way from its step to its loss.

    Attributes:
        offsets: For each task on that way, its seconds after the batch's departure if nothing holds it up.
    """

    def __init__(self, graph: Graph, batches: Iterable[int], cost: Sequence[float]) -> None:
        self._graph = graph
        self.offsets: dict[int, float] = {}
        self._ahead: list[list[int]] = [[] for _ in range(graph.stages)]
        self._departures: dict[int, float] = {}
        for batch in batches:
            (chain, *others), clock = graph.llm[batch], 0.0
            before, after = graph.steps[batch][graph.tasks[chain[0]].call :][:2]
            for task in (before, *chain, after):
                clock += sum(cost[other[-1]] for other in others) if task == after else 0.0
                self._ahead[graph.homes[task] or 0].append(task)
                self.offsets[task], clock = clock, clock + cost[task] + graph.latency

    def expect(self, task: int, start: float) -> None:
        self._departures[self._graph.tasks[task].batch] = start - self.offsets[task]

    def start(self, task: int, now: float) -> None:
        self._ahead[self._graph.homes[task] or 0].remove(task)
        self.expect(task, now)

    def longest(self, stage: int, now: float) -> float:
        """The seconds that a task of another batch may take there."""
        if not self._ahead[stage]:
            return inf
        tasks = self._graph.tasks
        times = (self._departures.get(tasks[task].batch, inf) + self.offsets[task] for task in self._ahead[stage])
        return min((time - now for time in times if time >= now), default=inf) / _FIT


def when_ready(graph: Graph, order: Sequence[int]) -> Schedule:
    """For a deep or irregular graph, where 1F1B's fixed order would wait for every round trip."""
    return play(graph, Rules(order, deep_budget(graph)))


def play(graph: Graph, rules: Rules) -> Schedule:
    greedy = _Greedy(graph, rules)
    return Schedule(greedy.play(), frozenset(greedy.recomputed), greedy.tp_ranks)


class _Greedy(ListScheduler):
    """The rule itself. Its ``cost`` and ``homes`` are the graph's, after splitting backwards and placing encoders."""

    def __init__(self, graph: Graph, rules: Rules) -> None:
        super().__init__(graph)
        self.rules, self.budget, self.quotas = rules, rules.memory_budget, Quotas(graph, rules.waits)
        self.stages = [_Stage(len(rules.order)) for _ in range(graph.stages)]
        slots = {batch: slot for slot, batch in enumerate(rules.order)}
        self.slot = [slots[task.batch] for task in graph.tasks]
        self.homes = list(graph.homes)
        self.parts = [self._slices(task) if rules.split else 0 for task in range(len(graph.tasks))]
        amounts = zip(graph.cost, graph.weight_time, self.parts, graph.tp_sizes, strict=True)
        self.cost = [(cost - weight * (parts > 0)) * tp / graph.tp_size for cost, weight, parts, tp in amounts]
        for task in filter(graph.is_step, range(len(graph.tasks))):  # the stage's other ranks wait for it
            self.cost[task] = graph.cost[task]
        self.started = [False] * len(graph.tasks)
        self.now = 0.0
        self.idle = set(range(graph.stages))
        self.entered = 0  # the batches that have reached the decoder, or ended without it
        batches = zip(graph.llm, graph.steps, strict=True)
        self.first_rows = {rows[0][0] if rows else steps[-1] for rows, steps in batches}
        # By module and by their owner's replica, the encoder microbatches that are ready and have no stage yet.
        self.movable: dict[tuple[str, int], _Heap] = {}
        self.chains = {chain[0]: chain for calls in graph.calls for chains in calls for chain in chains}
        self.generators = {task for chains in graph.generators for chain in chains for task in chain}
        self.later = [0.0] * len(graph.tasks)  # what a forward's chain will keep on its stage after it
        self.tp_ranks: dict[int, int] = {}
        self.recomputed: set[int] = set()
        for chain in self.chains.values():
            self._register(chain)
        largest = [max(stage.wanted, default=0.0) for stage in self.stages]
        self.most, self.caps = max(largest), [max(self.budget.fixed, size) * (1 + 1e-6) for size in largest]
        first_batches = rules.order[: graph.placement.balance_replicas] if rules.split and graph.regular else ()
        self.critical = CriticalPath(graph, first_batches, self.cost)

    def _slices(self, task: int) -> int:
        graph = self.graph
        return min(_SLICES, graph.layers[task]) if graph.weight_time[task] > _WORTH_SPLITTING * graph.cost[task] else 0

    def _register(self, chain: Chain) -> None:
        graph = self.graph
        if (home := graph.homes[chain[0]]) is None:
            return
        self._pick_tp_rank(chain, home)
        later: dict[int, float] = {}
        for task in reversed(chain):
            stage = graph.homes[task] or 0
            self.later[task] = later.get(stage, 0.0)
            later[stage] = self.later[task] + graph.activations[task]
            self.stages[stage].wanted[self.slot[task]] += graph.activations[task]
            self.arrival[task] = graph.all_gather_time[stage] if graph.is_llm(task) else 0.0

    def _pick_tp_rank(self, chain: Chain, home: int) -> None:
        if (tp_size := self.graph.tp_sizes[chain[0]]) < self.graph.tp_size:
            stage = self.stages[home]
            tp_rank = -(-stage.tp_rank // tp_size) * tp_size % self.graph.tp_size
            self.tp_ranks |= dict.fromkeys(chain, tp_rank)
            stage.tp_rank = tp_rank + tp_size

    def travels(self, consumer: int, stage: int) -> bool:
        return self.homes[consumer] != stage

    def on_ready(self, task: int) -> None:
        self.remind(self.arrival[task], _ARRIVAL, task)
        if task in self.critical.offsets and self.graph.needs[task]:
            self.critical.expect(task, max(self.arrival[task], self.stages[self.graph.homes[task] or 0].free_at))
            self._wake_all(self.now)

    def on_event(self, now: float, kind: int, subject: int) -> None:
        """At any one time, tasks arrive first, and then the stages choose, the last one first."""
        self.now = now
        if kind == _ARRIVAL:
            self._arrive(subject, now)
        elif self.stages[-subject].free_at <= now and not self._serve(-subject, now):
            self.idle.add(-subject)

    def _arrive(self, task: int, now: float) -> None:
        graph, item, module = self.graph, (self.slot[task], task), self.graph.tasks[task].kind.module
        if self.homes[task] is None:
            if task not in self.generators:
                heappush(self.movable.setdefault(self._source(task), []), item)
                return self._wake_all(now)
            holders = self.quotas.allowed_stages(chain := self.chains[task])
            self._assign(chain, min(holders, key=lambda holder: max(now, self.stages[holder].free_at)))
            self._wake_all(now)
        home = self.homes[task] or 0
        stage = self.stages[home]
        if module in (STEP, FIRST):
            heappush(stage.eager, item)
        elif graph.homes[task] is None and graph.forward_of[task] not in self.generators:
            heappush(stage.fillers[graph.is_backward[task]], item)
        elif self.rules.priority is None:
            heappush(stage.ready[graph.is_backward[task]], item)
        else:
            heappush(stage.ready[graph.is_backward[task]], (self.rules.priority[task], task))
            if not graph.is_backward[task]:
                heappush(stage.oldest, item)
        if home in self.idle:
            self.idle.remove(home)
            self.remind(now, _CHOICE, -home)

    def _serve(self, home: int, now: float) -> bool:
        stage = self.stages[home]
        if stage.eager:
            return self._start(heappop(stage.eager)[1], home, now)
        longest = self.critical.longest(home, now)
        forward, backward = self._forward(home), stage.ready[1][0][1] if stage.ready[1] else None
        if self.rules.priority is not None:
            backward_next = stage.went_forward
        else:
            backward_next = forward is None or backward is None or self.slot[backward] <= self.slot[forward]
        task = backward if forward is None or (backward is not None and backward_next) else forward
        if task is not None and task == forward and self.graph.stages > self.graph.pp:  # other replicas may be waiting
            chain, ahead = self._next_movable(home), self.graph.pp == 1
            if chain and self._turn(chain[0]) <= self._turn(task) + ahead and self._fill(home, now, longest):
                return True
        if task is not None and (self.cost[task] <= longest or not self._turn(task)):
            is_backward = self.graph.is_backward[task]
            stage.went_forward = not is_backward
            if is_backward or self.rules.priority is None:
                heappop(stage.ready[is_backward])
            return self._start(task, home, now)
        if forward is None and stage.ready[0] and stage.slices[0]:  # the forward waits for their memory
            return self._backward_weight(stage.slices[0].popleft(), home, now)
        return self._fill(home, now, longest)

    def _forward(self, home: int) -> int | None:
        """The best forward that is ready, if it leaves memory for all that older batches still need."""
        stage, size = self.stages[home], self.graph.activations
        for heap in (stage.ready[0], stage.oldest):
            while heap and self.started[heap[0][1]]:
                heappop(heap)
            if heap:
                task = heap[0][1]
                spare = self.caps[home] - stage.kept[0] - size[task]
                if spare >= self.most or self.graph.homes[task] is None:
                    return task
                while stage.served < self.slot[task] and stage.wanted[stage.served] <= 1e-9 * self.most:
                    stage.served += 1
                older = stage.wanted[stage.served : self.slot[task]]
                if spare >= max((self.later[task], *older)):
                    return task
        return None

    def _source(self, task: int) -> tuple[str, int]:
        graph, (kind, batch, *_) = self.graph, self.graph.tasks[task]
        return kind.module, self.quotas.dealt.get(task, graph.batches[batch].owner // graph.placement.grid.replica_size)

    def _turn(self, task: int) -> int:
        """The replicas of a balance group each take one batch in a turn."""
        return self.slot[task] // self.graph.placement.balance_replicas

    def _next_movable(self, home: int) -> Chain | None:
        """The most urgent encoder microbatch that this stage may take. Its own replica's come first in a turn."""
        own = home // self.graph.pp
        oldest = [(self._turn(heap[0][1]), key[1] != own, *heap[0]) for key, heap in self.movable.items() if heap]
        chains = (self.chains[task] for *_, task in sorted(oldest))
        return next((chain for chain in chains if self.quotas.allows(chain, home)), None)

    def _fill(self, home: int, now: float, longest: float) -> bool:
        stage, graph = self.stages[home], self.graph
        if stage.fillers[0]:
            return self._start(heappop(stage.fillers[0])[1], home, now)
        chain = self._next_movable(home)
        if chain is not None and self.cost[chain[0]] > longest and self._turn(chain[0]):
            chain = None
        needed = chain is not None and self.slot[chain[0]] < self.entered + graph.placement.balance_replicas
        spare = ((task, self.budget.movable - self.stages[at].kept[1]) for at, task in enumerate(chain or (), home))
        full = any(graph.activations[task] > max(0.0, left) for task, left in spare)
        if chain is None or full:
            for slices in stage.slices[full:]:
                if slices:
                    return self._backward_weight(slices.popleft(), home, now)
            if stage.fillers[1]:
                return self._start(heappop(stage.fillers[1])[1], home, now)
            if chain is None or not needed:
                return bool(stage.slices[0]) and self._backward_weight(stage.slices[0].popleft(), home, now)
        heappop(self.movable[self._source(chain[0])])
        self._assign(chain, home)
        for task in chain if full and self.budget.strict else ():
            self.recomputed.add(task)
            backward = graph.twin[task]
            self.cost[backward] += self.cost[task] + graph.weight_time[backward] * (self.parts[backward] > 0)
            self.parts[backward] = 0
        self._wake_all(now)
        return self._start(chain[0], home, now)

    def _assign(self, chain: Chain, home: int) -> None:
        self.quotas.give(chain, home)
        self._pick_tp_rank(chain, home)
        for part, task in enumerate(chain):
            self.homes[task] = self.homes[self.graph.twin[task]] = home + part
            self.stages[home + part].kept[1] += self.graph.activations[task]

    def _wake_all(self, now: float) -> None:
        while self.idle:
            self.remind(now, _CHOICE, -self.idle.pop())

    def _occupy(self, task: int, home: int, now: float, seconds: float) -> float:
        movable = self.graph.homes[task] is None
        end = self.stages[home].free_at = now + seconds * (self.quotas.slowness[home] if movable else 1.0)
        self.remind(end, _CHOICE, -home)
        return end

    def _backward_weight(self, task: int, home: int, now: float) -> bool:
        graph, stage = self.graph, self.stages[home]
        self.add(Op.BACKWARD_WEIGHT, task, home)
        stage.kept[graph.homes[task] is None] -= graph.activations[task] / self.parts[task]
        self._occupy(task, home, now, graph.weight_time[task] / self.parts[task])
        return True

    def _start(self, task: int, home: int, now: float) -> bool:
        graph, stage, movable = self.graph, self.stages[home], self.graph.homes[task] is None
        end, self.started[task] = self._occupy(task, home, now, self.cost[task]), True
        if not graph.is_backward[task]:
            if not movable:
                stage.kept[0] += graph.activations[task]
                stage.wanted[self.slot[task]] -= graph.activations[task]
            elif task in self.recomputed:
                stage.kept[1] -= graph.activations[task]
            if task in self.first_rows:
                self.entered += 1
                self._wake_all(now)
        elif self.parts[task]:
            stage.slices[movable].extend([task] * self.parts[task])
        elif graph.twin[task] not in self.recomputed:
            stage.kept[movable] -= graph.activations[task]
        if task in self.critical.offsets:
            self.critical.start(task, now)
            self._wake_all(now)
        self.run(task, home, end)
        return True
