"""``optimus``: encoder work in the bubbles of the LLM's 1F1B schedule."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.filling import BubbleFiller, Thresholds
from optimus_lightning.schedule.policies.greedy import when_ready
from optimus_lightning.schedule.policies.memory import encoder_budgets, encoder_peaks, fixed_loads
from optimus_lightning.schedule.policies.one_f_one_b import one_f_one_b, warmups
from optimus_lightning.schedule.policies.ordering import by_turns, heavy_first, light_ends
from optimus_lightning.schedule.policies.sharing import Shares
from optimus_lightning.schedule.preset import Encoders, Preset


def candidates(graph: Graph) -> Iterator[Schedule]:
    """Candidates, the most promising first. No single way of filling wins on every step."""
    budgets = encoder_budgets(graph)
    deep = max(1, graph.pp - 1)
    both, short, late = light_ends(graph, deep, deep), light_ends(graph, 1, 1), light_ends(graph, 1, deep)
    if not graph.regular:
        yield from (when_ready(graph, order) for order in (both, short, late))
        return
    shares, finishing = coarse(graph, both)
    ends = ((deep, 1), (deep + 1, 0), (0, 1), (deep + 1, 1)) if any(graph.tp_comm_time + graph.all_gather_time) else ()
    ways = (
        *((heavy_first(graph, *counts), Thresholds(1.0, 1.0, 0.0)) for counts in ends),
        (short, Thresholds(forward_fit=0.0, backward_fit=0.5, load_fit=0.0)),
        (late, Thresholds(forward_fit=0.5, backward_fit=0.0, load_fit=0.0)),
        (both, Thresholds(forward_fit=0.0, backward_fit=0.0, load_fit=0.5)),
        (both, Thresholds(forward_fit=1.0, backward_fit=0.5, load_fit=0.0)),
        (finishing, Thresholds(forward_fit=0.0, backward_fit=0.0, load_fit=0.0)),
    )
    for warmup in warmups(graph, long_first=graph.pp > 2) if "pp" in graph.overlaps else ():
        for order, thresholds in ways:
            yield BubbleFiller(graph, order, one_f_one_b(graph, order, warmup), budgets, thresholds).schedule()
    chains = [chain for batch in both for chain in graph.encoders[batch]]
    schedule = shares.around(chains, one_f_one_b(graph, finishing, warmups(graph)[0]))
    peaks = zip(encoder_peaks(graph, schedule), budgets, strict=True)
    if "pp" not in graph.overlaps or all(peak <= budget for peak, budget in peaks):
        yield schedule


def coarse(graph: Graph, order: list[int]) -> tuple[Shares, list[int]]:
    """Share the encoder work among the bubbles before each stage's first LLM task, and order the batches globally.

    Returns the shares, and the batches in the order that their features become complete.
    """
    loads = fixed_loads(graph)
    # A stage's bubble grows with its depth, and shrinks where its own LLM work is above the average.
    hop = sum(graph.cost[task] for task in graph.llm[order[0]][0]) / graph.placement.virtual_stages
    bubbles = [rank // graph.tp_size % graph.pp * hop - (load - min(loads)) / 3 for rank, load in enumerate(loads)]
    shares = Shares(graph, [-bubble for bubble in bubbles])
    finished = dict.fromkeys(order, 0.0)
    for batch in order:
        for chain in graph.encoders[batch]:
            rank = shares.give(chain)
            finished[batch] = max(finished[batch], shares.clocks[rank] + bubbles[rank])
    # A batch without items has no finishing time, so it keeps its place.
    by_time = iter(sorted((batch for batch in order if graph.encoders[batch]), key=finished.__getitem__))
    return shares, by_turns(graph, (next(by_time) if graph.encoders[batch] else batch for batch in order))


PRESET = Preset(
    name="optimus",
    candidates=candidates,
    encoders=Encoders.EVERY_STAGE,
    interleaves=True,
    v_shape_from=3,  # of two stages, the one with both ends would take a tenth more memory
    fills_bubbles=True,
)
