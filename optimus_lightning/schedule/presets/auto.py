"""``auto``: split backwards, and encoder microbatches wherever a stage of the balance group would wait."""

from collections.abc import Iterator

from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_budget
from optimus_lightning.schedule.policies.ordering import light_ends, shared_first
from optimus_lightning.schedule.policies.recompute import within_limit
from optimus_lightning.schedule.preset import Encoders, Preset
from optimus_lightning.schedule.presets import balanced, first_stage, optimus, phases
from optimus_lightning.schedule.simulator import Simulation


def candidates(graph: Graph) -> Iterator[Schedule]:
    """After the first candidate come other orders, in which the stages that had to wait take less encoder work."""
    rules = Rules(light_ends(graph, 2, graph.pp), usual_budget(graph), split=graph.pp > 1)
    if graph.pp == 1:
        yield within_limit(graph, rules._replace(order=shared_first(graph)))
    yield (schedule := within_limit(graph, rules))
    waits = _waits(graph, schedule)
    for first, last in ((graph.pp, 0), (1, 1), (2, graph.pp)):
        yield within_limit(graph, rules._replace(order=light_ends(graph, first, last), waits=waits))


def _waits(graph: Graph, schedule: Schedule) -> list[float]:
    """For each stage, the seconds that it idles before its last action ends."""
    simulation, waits = Simulation(graph, schedule), []
    ends = {id(action): end for action, _, end in simulation.played}
    for order in schedule.orders:
        tasks = (action.task.number for action in order if action.op is Op.RUN)
        busy = sum(graph.cost[task] * graph.tp_sizes[task] for task in tasks) / graph.tp_size
        waits.append(max(0.0, ends[id(order[-1])] - busy) if order else 0.0)
    return waits


PRESET = Preset(
    name="auto",
    candidates=candidates,
    encoders=Encoders.EVERY_STAGE,
    alternatives=(optimus.PRESET, phases.PRESET, balanced.PRESET, first_stage.PRESET),
    interleaves=True,
    v_shape_from=2,
    splits_backward=True,
    fills_bubbles=True,
    follows_memory_limit=True,
    trims_padding=True,
    needs_pipeline=False,
)
