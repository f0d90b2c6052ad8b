"""Cuts the modules into chunks of even cost, and places those on a grid as each preset asks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import inf

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.grids import divisors, encoder_grid, legal_tp_sizes, option
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape, in_turn
from optimus_lightning.schedule.placement import LLM, Chunk, Grid, Placement, chunks_of
from optimus_lightning.schedule.preset import Encoders, Preset
from optimus_lightning.schedule.presets import PRESETS

Shapes = Mapping[str, ModuleShape]
Chunks = dict[str, tuple[Chunk, ...]]

_BALANCED_REPLICAS = 4  # replicas, at most. Each rank plays the whole schedule of its balance group
_MOST_SEGMENTS = 4  # of a module. More cost more in transfers than they gain


def place(schedule: str, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan]) -> Placement:
    """Place every module's layers. ``plans`` has the LLM's, and those given for encoders and generators."""
    preset, generators = PRESETS[schedule], tuple(name for name in shapes if shapes[name].follows)
    tp_sizes = {name: legal_tp_sizes(shape, grid.tp)[-1] for name, shape in shapes.items()}
    if generators and grid.tp > 1:
        raise OptimusError(f"Layout(generators=) cannot follow a tensor-parallel LLM. Set tp=1 in llm={plans[LLM]}.")
    _check_contradictions(preset, plans)
    if preset.encoders is Encoders.SEGMENTS:
        chunks, interleave = _in_segments(grid, shapes, plans)
    elif preset.encoders is Encoders.UNITS:
        chunks = _in_units(grid, shapes, plans, tp_sizes)
    else:
        chunks = _along_the_llm(preset, grid, interleave, shapes, plans, tp_sizes)
    balance_replicas = max(size for size in divisors(grid.dp) if size <= _BALANCED_REPLICAS) if preset.balances else 1
    tp_sizes = {name: tp_size for name, tp_size in tp_sizes.items() if tp_size > 1}
    ordered = {name: chunks[name] for name in shapes}
    experts = shapes[LLM].mixture is not None
    return Placement(grid, interleave, ordered, tp_sizes, plans[LLM].v_shape, generators, balance_replicas, experts)


def _along_the_llm(
    preset: Preset, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan], tp_sizes: dict[str, int]
) -> Chunks:
    virtual_stages, chained = grid.pp * interleave, preset.chained
    given = {name: plan.layers for name, plan in plans.items() if plan.layers and (chained or name == LLM)}
    for name, counts in given.items():
        _check_counts(name, counts, shapes[name], virtual_stages)
    if preset.encoders is Encoders.CHAIN:
        chunks = _balanced(shapes, given, virtual_stages)
    else:
        chunks = {name: (Chunk(0, len(s.layers), (virtual_stages - 1) * s.follows),) for name, s in shapes.items()}
        chunks[LLM] = chunks_of(given.get(LLM) or _cut_chain({LLM: shapes[LLM]}, virtual_stages)[LLM])
        for name in (name for name in shapes if name != LLM and not chained):
            chunks[name], tp_sizes[name] = _own_pipeline(name, plans.get(name, Plan()), grid, shapes[name])
    empty = set(range(virtual_stages)) - {chunk.virtual_stage for part in chunks.values() for chunk in part}
    if empty:
        cause = f"llm={plans[LLM]} leaves virtual stage {min(empty)} without layers under schedule={preset.name!r}."
        raise OptimusError(f"{cause} Give it at least one in Plan(layers=).")
    return chunks


def most_segments(layers: int, stages: int) -> int:
    return min(_MOST_SEGMENTS, layers // stages) if stages > 1 else 1


def _in_segments(grid: Grid, shapes: Shapes, plans: Mapping[str, Plan]) -> tuple[Chunks, int]:
    """DIP's partitioning: each module gets whole interleave rounds, as many as make them about equally long.

    A module with fewer layers than there are stages takes its first ones.
    """
    work = {name: shape.flops for name, shape in shapes.items()}
    least = min(filter(None, work.values()), default=1.0)
    chunks, rounds, stages = {}, 0, grid.pp
    for name in in_turn(shapes):
        plan, layers = plans.get(name, Plan()), len(shapes[name].layers)
        if plan.v_shape or len(plan.layers or ()) % stages:
            raise OptimusError(
                f"schedule='dip' gives each module whole rounds down the {stages} stages, which contradicts "
                f"{option(name)}={plan}. Leave v_shape= out, and give layers= a multiple of {stages} counts."
            )
        most = most_segments(layers, stages)
        count = len(plan.layers or ()) // stages or plan.interleave or max(1, int(min(most, work[name] / least)))
        virtual_stages = count * stages
        used = virtual_stages if name == LLM or plan.interleave else min(virtual_stages, layers)
        counts = plan.layers or [*_cut_chain({name: shapes[name]}, used)[name], *[0] * (virtual_stages - used)]
        _check_counts(name, counts, shapes[name], virtual_stages)
        chunks[name], rounds = chunks_of([*[0] * (rounds * stages), *counts]), rounds + count
    return chunks, rounds


def _in_units(grid: Grid, shapes: Shapes, plans: Mapping[str, Plan], tp_sizes: dict[str, int]) -> Chunks:
    chunks = {}
    if given := plans[LLM].layers:
        _check_counts(LLM, given, shapes[LLM], len(given))
    for name, span in spans(grid, shapes, plans).items():
        if name == LLM:
            chunks[LLM] = chunks_of(given or [*[0] * span.start, *_cut_chain({LLM: shapes[LLM]}, len(span))[LLM]])
        else:
            unit = replace(grid, pp=len(span))
            own, tp_sizes[name] = _own_pipeline(name, plans.get(name, Plan()), unit, shapes[name])
            chunks[name] = tuple(replace(chunk, span=span) for chunk in own)
    return chunks


def spans(grid: Grid, shapes: Shapes, plans: Mapping[str, Plan]) -> dict[str, range]:
    """DistTrain's orchestration: which of a replica's stages each encoder, the LLM and each generator get.

    The slowest unit sets the throughput. So giving the next stage to it, again and again, is the best there is.
    """
    names, llm = in_turn(shapes), plans[LLM]
    if llm.rounds not in (None, 1) or len(llm.layers or ()) > grid.pp:
        raise OptimusError(f"schedule='disttrain' gives each stage one virtual stage, which contradicts llm={llm}.")
    given = {name: _stages(name, plan, grid) for name, plan in plans.items() if name != LLM and plan.dp is not None}
    steps = {name: 1 if name == LLM else plans.get(name, Plan()).pp or 1 for name in names}
    pools = [(names, grid.pp)]
    if llm.layers is not None:
        used, at = [virtual_stage for virtual_stage, count in enumerate(llm.layers) if count], names.index(LLM)
        given[LLM] = used[-1] + 1 - used[0]
        pools = [(names[:at], used[0]), (names[at + 1 :], grid.pp - 1 - used[-1])]
    counts = steps | given
    for pool, stages in pools:
        while spare := stages - sum(counts[name] for name in pool):
            growing = [name for name in pool if name not in given and steps[name] <= spare]
            growing = [name for name in growing if name != LLM or counts[LLM] < len(shapes[LLM].layers)]
            if not growing:
                raise OptimusError(
                    f"schedule='disttrain' gives each module stages of its own, but {pool or 'no modules'} take "
                    f"{stages - spare} of them where there are {stages}. Change Trainer(devices=), the zeros in "
                    "llm=Plan(layers=), or the pp= and dp= in encoders=."
                )
            slowest = max(growing, key=lambda name: shapes[name].flops / counts[name])
            counts[slowest] += steps[slowest]
    starts = {name: sum(counts[other] for other in names[:index]) for index, name in enumerate(names)}
    return {name: range(starts[name], starts[name] + counts[name]) for name in names}


def _stages(name: str, plan: Plan, grid: Grid) -> int:
    """The stages of a replica that a plan fills. Its ``dp`` counts the copies over all replicas."""
    copies, rest = divmod((plan.dp or 1) * plan.tp, grid.dp * grid.tp)
    if rest:
        raise OptimusError(
            f"{option(name)}={plan} must fill whole stages under schedule='disttrain': make dp x tp a multiple of "
            f"{grid.dp * grid.tp}."
        )
    return copies * (plan.pp or 1)


def _check_counts(name: str, counts: Sequence[int], shape: ModuleShape, virtual_stages: int) -> None:
    subject = f"{option(name)}=Plan(layers={counts})"
    if len(counts) != virtual_stages:
        raise OptimusError(f"{subject} has {len(counts)} counts, but pp x interleave is {virtual_stages}.")
    if sum(counts) != len(shape.layers):
        hint = "" if len(shape.layers) > 1 or name == LLM else " (an Encoder without layers= counts as one)"
        raise OptimusError(f"{subject} adds up to {sum(counts)}, but there are {len(shape.layers)} layers{hint}.")


def _own_pipeline(name: str, plan: Plan, grid: Grid, shape: ModuleShape) -> tuple[tuple[Chunk, ...], int]:
    """An encoder's chunks and tensor-parallel size under a plan of its own."""
    legal = encoder_grid(name, plan, grid, shape)
    parts = legal.pp or 1
    counts = plan.layers or _cut_chain({name: shape}, parts)[name]
    _check_counts(name, counts, shape, parts)
    if not all(counts):
        raise OptimusError(f"{option(name)}={plan} leaves a stage of the encoder without layers. Give each one.")
    return tuple(Chunk(c.start, c.stop, None, part, parts) for part, c in enumerate(chunks_of(counts))), legal.tp


def _check_contradictions(preset: Preset, plans: Mapping[str, Plan]) -> None:
    for name, plan in ((name, plan) for name, plan in plans.items() if name != LLM):
        allowed = {Encoders.CHAIN: Plan(layers=plan.layers), Encoders.FIRST_STAGE: Plan()}
        allowed[Encoders.SEGMENTS] = Plan(layers=plan.layers, interleave=plan.interleave)
        if plan != allowed.get(preset.encoders, plan):
            cause = f"schedule={preset.name!r} contradicts {option(name)}={plan}, which gives the encoder its own grid."
            raise OptimusError(f"{cause} Leave encoders= out, or use schedule='optimus'.")
        if not preset.chained and plan.layers is not None and plan.pp is None:
            raise OptimusError(
                f"schedule={preset.name!r} contradicts {option(name)}={plan}, which asks for a cut along the LLM's "
                "pipeline. Add pp= for a pipeline of the encoder's own, or use schedule='balanced'."
            )


def _balanced(shapes: Shapes, given: Mapping[str, Sequence[int]], virtual_stages: int) -> Chunks:
    """The encoders' layers, the LLM's and the generators', as one chain."""
    if not given:
        counts = _cut_chain({name: shapes[name] for name in in_turn(shapes)}, virtual_stages)
        return {name: chunks_of(counts[name]) for name in shapes}
    if LLM not in given:
        raise OptimusError("encoders=Plan(layers=) cuts only a part of the chain. Give llm=Plan(layers=) too.")
    chunks = {name: chunks_of(counts) for name, counts in given.items()}
    start, end = (chunks[LLM][index].virtual_stage or 0 for index in (0, -1))
    # The modules that have no cut of their own share the virtual stages that the LLM leaves free.
    before, after = range(max(1, start)), range(min(end + 1, virtual_stages - 1), virtual_stages)
    for follows, free in ((False, before), (True, after)):
        if rest := {name: s for name, s in shapes.items() if name not in given and s.follows == follows}:
            cut = _cut_chain(rest, len(free))
            chunks |= {name: chunks_of([*[0] * free.start, *counts]) for name, counts in cut.items()}
    for name in (name for name in shapes if name != LLM and not shapes[name].follows):
        if (chunks[name][-1].virtual_stage or 0) > start:
            cause = f"{option(name)}=Plan(layers={given[name]}) ends after the LLM starts, at virtual stage {start}."
            raise OptimusError(f"{cause} Move the encoder's layers ahead of the LLM's.")
    return chunks


def _cut_chain(chain: Shapes, virtual_stages: int) -> dict[str, Sequence[int]]:
    """Each module's layer count for each virtual stage, for the modules in a row."""
    names = [name for name, shape in chain.items() for _ in shape.layers]
    costs = [sum(work) for shape in chain.values() for work in shape.layers]
    runs = [names[start:stop] for start, stop in pairwise((0, *accumulate(partition(costs, virtual_stages))))]
    return {name: [run.count(name) for run in runs] for name in chain}


def partition(costs: Sequence[float], parts: int) -> list[int]:
    """Lengths of ``parts`` non-empty runs whose largest cost is least, and which are even within that."""
    if len(costs) < parts:
        cause = f"{len(costs)} layers are too few for {parts} virtual stages."
        raise OptimusError(f"{cause} Lower Plan(pp=) or Plan(interleave=).")
    prefix = [0.0, *accumulate(costs)]
    largest, _ = _best_cut(prefix, parts, max, limit=prefix[-1] / parts + max(costs))
    _, lengths = _best_cut(prefix, parts, lambda total, run: total + run * run, limit=largest)
    return lengths


def _best_cut(
    prefix: list[float], parts: int, combine: Callable[[float, float], float], limit: float
) -> tuple[float, list[int]]:
    """Dynamic programming over the cuts whose runs cost at most ``limit``."""
    size = len(prefix) - 1
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for done in range(1, parts + 1):
        following: dict[int, tuple[float, list[int]]] = {}
        for start, (score, lengths) in best.items():
            for stop in range(start + 1, size - (parts - done) + 1):
                run = prefix[stop] - prefix[start]
                if run > limit * (1 + 1e-9):
                    break
                if combine(score, run) <= following.get(stop, (inf,))[0]:
                    following[stop] = (combine(score, run), [*lengths, stop - start])
        best = following
    return best[size]
