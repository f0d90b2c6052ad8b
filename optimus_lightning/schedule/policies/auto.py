"""``auto``: split backwards, and encoder pieces wherever a stage of the pod would wait."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_room
from optimus_lightning.schedule.policies.ordering import light_ends
from optimus_lightning.schedule.policies.thrift import within_limit
from optimus_lightning.schedule.simulator import simulate


def auto(graph: Graph) -> Iterator[Schedule]:
    """After the first candidate come other orders, in which the stages that had to wait take fewer pieces."""
    rules = Rules(light_ends(graph, 2, graph.pp), usual_room(graph), split=True)
    yield (schedule := within_limit(graph, rules))
    waits = _waits(graph, schedule)
    for head, tail in ((graph.pp, 0), (1, 1), (2, graph.pp)):
        yield within_limit(graph, rules._replace(order=light_ends(graph, head, tail), waits=waits))


def _waits(graph: Graph, schedule: Schedule) -> list[float]:
    """For each stage, the seconds that it idles before its last task ends."""
    simulation, waits = simulate(graph, schedule), []
    for order in schedule.orders:
        ends = [simulation.end[task] for task in order[-1:]]
        ends += [end for task in order[-1:] for *_, end in simulation.weighed.get(task, ())]
        busy = sum(graph.cost[task] * graph.width[task] for task in order) / graph.lanes
        waits.append(max(0.0, max(ends, default=0.0) - busy))
    return waits
