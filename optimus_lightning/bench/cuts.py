"""The best cut of the encoder + LLM chain for a fixed pipeline schedule, found by simulating that schedule."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from itertools import pairwise, permutations
from typing import NamedTuple

import numpy as np

from optimus_lightning.bench.workload import Workload, draw_counts
from optimus_lightning.planner.cuts import partition

TRIAL_STEPS = 64


class Action(NamedTuple):
    kind: str  # "F" forward, "B" whole backward, or its two halves: "I" for inputs and "W" for weights
    stage: int
    microbatch: int


Order = Sequence[Sequence[Action]]  # one sequence per rank


def one_f_one_b(ranks: int, microbatches: int) -> Order:
    """The order of the plain 1F1B schedule."""
    order = []
    for rank in range(ranks):
        ahead = min(ranks - rank, microbatches)
        actions = [Action("F", rank, microbatch) for microbatch in range(ahead)]
        for microbatch in range(microbatches):
            actions.append(Action("B", rank, microbatch))
            if microbatch + ahead < microbatches:
                actions.append(Action("F", rank, microbatch + ahead))
        order.append(actions)
    return order


def best_cut(workload: Workload, order: Order) -> tuple[int, ...]:
    """Layers per stage. Starts from the cut that is most even by cost, and moves layers while that shortens the step.

    The trial steps follow the race's distribution of image counts, but are not its batches.
    """
    settings = workload.settings
    counts = draw_counts(workload.kind, TRIAL_STEPS, settings.microbatches, np.random.default_rng([settings.seed, 1]))
    per_image, per_sample = workload.dimensions.chain_flops()
    stages = 1 + max(action.stage for actions in order for action in actions)
    cut = tuple(partition((per_image * counts.mean() + per_sample).tolist(), stages))
    while True:
        cuts = [cut, *_neighbours(cut)]
        times = simulate(order, np.array(cuts), per_image, per_sample, counts)
        if times.min() >= times[0] * (1 - 1e-9):
            return cut
        cut = cuts[int(times.argmin())]


def simulate(
    order: Order, cuts: np.ndarray, per_image: np.ndarray, per_sample: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The mean step time, in FLOPs, of each row of `cuts` over the steps in `counts`. Transfers are free."""
    ends = np.pad(cuts.cumsum(axis=1), ((0, 0), (1, 0)))
    image_cost, sample_cost = (np.diff(np.pad(cost.cumsum(), (1, 0))[ends]) for cost in (per_image, per_sample))
    needs = _dependencies(order, stages=cuts.shape[1])
    finish: dict[Action, np.ndarray] = {}
    for action in TopologicalSorter(needs).static_order():
        kind, stage, microbatch = action
        forward = np.outer(image_cost[:, stage], counts[:, microbatch]) + sample_cost[:, stage, None]
        # PyTorch's first stage leaves its whole backward to the weight pass.
        passes = {"F": 1, "B": 2, "I": 1 if stage else 0, "W": 1 if stage else 2}[kind]
        start = np.max([finish[need] for need in needs[action]], axis=0) if needs[action] else 0
        finish[action] = start + passes * forward
    return np.max([finish[actions[-1]] for actions in order], axis=0).mean(axis=1)


def split_cut(cut: Sequence[int], encoder_layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A cut of the chain as the encoder's and the LLM's layers per stage."""
    ends = np.minimum(np.cumsum([0, *cut]), encoder_layers)
    encoder = tuple(int(layers) for layers in np.diff(ends))
    return encoder, tuple(both - own for both, own in zip(cut, encoder, strict=True))


def _neighbours(cut: tuple[int, ...]) -> list[tuple[int, ...]]:
    moves = (pair for pair in permutations(range(len(cut)), 2) if cut[pair[0]] > 1)
    return [tuple(n - (stage == giver) + (stage == taker) for stage, n in enumerate(cut)) for giver, taker in moves]


def _dependencies(order: Order, stages: int) -> dict[Action, list[Action]]:
    needs: dict[Action, list[Action]] = {action: [] for actions in order for action in actions}
    for actions in order:
        for earlier, later in pairwise(actions):
            needs[later].append(earlier)
    for (kind, stage, microbatch), needed in needs.items():
        if kind == "F" and stage > 0:
            needed.append(Action(kind, stage - 1, microbatch))
        elif kind in ("B", "I") and stage < stages - 1:
            needed.append(Action(kind, stage + 1, microbatch))
    return needs
