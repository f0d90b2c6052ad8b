"""How many encoder activations a stage may keep."""

from optimus_lightning.schedule.graph import Graph, Schedule


def encoder_budgets(graph: Graph) -> list[float]:
    """For each stage, its share of a window of microbatches. The window's length depends on the pipeline alone.

    A stage that has less LLM work gets more of the window. In a short step, later stages may also keep what their
    warm-up bubble holds, as the matching backwards are all that can fill their cool-down.
    """
    stages, count = graph.stages, len(graph.microbatches)
    sizes = [sum(graph.size[chain[0]] for chain in chains) for chains in graph.pieces]
    window = 2 * stages + (2 if graph.placement.interleave > 1 else 0)
    total = max(sizes) + (window - 1) * sum(sizes) / count
    loads = llm_loads(graph)
    room = [max(0.0, sum(graph.cost) / stages - load) for load in loads]
    shares = [max(1 / stages, free / sum(room)) if any(room) else 1 / stages for free in room]
    encoding = sum(graph.cost[chain[0]] for chains in graph.pieces for chain in chains)
    hop = sum(graph.cost[chain[0]] for chain in graph.llm) / count
    warmup = hop * sum(sizes) / encoding * min(1.0, 4 * stages / count) ** 2 if encoding else 0.0
    return [(total * share + stage * warmup) * (1 + 1e-6) for stage, share in enumerate(shares)]


def llm_loads(graph: Graph) -> list[float]:
    """Seconds of LLM work on each stage."""
    loads = [0.0] * graph.stages
    for chain in graph.llm:
        for task in chain:
            loads[graph.home(task) or 0] += graph.cost[task] + graph.cost[task + 1]
    return loads


def encoder_peaks(graph: Graph, schedule: Schedule) -> list[float]:
    """The most encoder activations that each stage keeps at once."""
    peaks = []
    for order in schedule.orders:
        live = peak = 0.0
        for task in order:
            forward = task & ~1
            if graph.tasks[task].piece is not None and forward not in schedule.recomputed:
                live += graph.size[task] if task == forward else -graph.size[task]
                peak = max(peak, live)
        peaks.append(peak)
    return peaks
