"""Adds the tasks that a fixed order leaves out, by playing the step forward in time.

When a step task is ready depends on other ranks, so it has no fixed place among its own rank's tasks.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from optimus_lightning.schedule.graph import Graph, Schedule


def with_steps(graph: Graph, orders: Sequence[Sequence[int]], lanes: Mapping[int, int]) -> Schedule:
    """Each task that is not in ``orders`` runs as soon as it is ready and its rank is free.

    Where the orders wait for each other, as those of two replicas that share a batch can, one task goes out of turn.
    """
    queues, first_lanes = [deque(order) for order in orders], {**lanes, **graph.step_lanes}
    fixed = {task: stage for stage, order in enumerate(orders) for task in order}
    missing = [len(needs) + task % 2 for task, needs in enumerate(graph.needs)]
    arrival, clocks = [0.0] * len(graph.tasks), [0.0] * graph.seats
    merged: list[list[int]] = [[] for _ in orders]
    ready = [(0.0, False, steps[0]) for steps in graph.steps]
    while ready or any(queues):
        if not ready:
            _, task, queue = min((at, t, queue) for queue in queues for at, t in enumerate(queue) if not missing[t])
            queue.remove(task)
            queue.appendleft(task)
            ready.append((0.0, True, task))
        time, in_order, task = heappop(ready)
        stage = fixed[task] if in_order else graph.homes[task] or 0
        seat = stage * graph.lanes + first_lanes.get(task & ~1, 0)
        seats = slice(seat, seat + graph.width[task])
        if (start := max(arrival[task], graph.head[stage] * graph.is_llm(task), *clocks[seats])) > time:
            heappush(ready, (start, in_order, task))
            continue
        end = time + graph.cost[task]
        clocks[seats] = [end] * graph.width[task]
        merged[stage].append(task)
        if in_order:
            queues[stage].popleft()
            if queues[stage] and not missing[queues[stage][0]]:
                heappush(ready, (0.0, True, queues[stage][0]))
        for consumer in graph.consumers(task):
            home = fixed.get(consumer, graph.homes[consumer] or 0)
            arrival[consumer] = max(arrival[consumer], end + graph.latency * (home != stage))
            missing[consumer] -= 1
            if not missing[consumer] and (consumer not in fixed or queues[home][0] == consumer):
                heappush(ready, (arrival[consumer], consumer in fixed, consumer))
    return Schedule(merged, lanes=lanes)
