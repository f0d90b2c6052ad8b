"""Each preset's placement of the layers on a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.partition import partition
from optimus_lightning.plan.placement import LLM, Chunk, Placement, chunks_of
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape, in_turn
from optimus_lightning.planner.degrees import chain_widths, divisors, encoder_grid, option
from optimus_lightning.planner.segments import segments
from optimus_lightning.planner.units import spans

Shapes = Mapping[str, ModuleShape]
Chunks = dict[str, tuple[Chunk, ...]]

_BASELINES = ("balanced", "first_stage")
_POD = 4  # replicas, at most. Each rank plays the whole schedule of its pod


def place(preset: str, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan]) -> Placement:
    """``plans`` holds the LLM's plan, and those that the user gave for encoders and generators."""
    generators, widths = tuple(name for name in shapes if shapes[name].follows), chain_widths(grid, shapes)
    if generators and grid.tp > 1:
        raise OptimusError(f"Layout(generators=) cannot follow a tensor-parallel LLM. Set tp=1 in llm={plans[LLM]}.")
    _check_contradictions(preset, plans)
    if preset == "dip":
        chunks, interleave = _in_segments(grid, shapes, plans)
    elif preset == "disttrain":
        chunks = _in_units(grid, shapes, plans, widths)
    else:
        chunks = _along_the_llm(preset, grid, interleave, shapes, plans, widths)
    pod = 1 if preset in _BASELINES else max(size for size in divisors(grid.dp) if size <= _POD)
    widths = {name: width for name, width in widths.items() if width > 1}
    ordered = {name: chunks[name] for name in shapes}
    return Placement(grid, interleave, ordered, widths, plans[LLM].v_shape, generators, pod)


def _along_the_llm(
    preset: str, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan], widths: dict[str, int]
) -> Chunks:
    positions, chained = grid.pp * interleave, preset in _BASELINES
    given = {name: plan.layers for name, plan in plans.items() if plan.layers and (chained or name == LLM)}
    for name, counts in given.items():
        _check_counts(name, counts, shapes[name], positions)
    if preset == "balanced":
        chunks = _balanced(shapes, given, positions)
    else:
        chunks = {name: (Chunk(0, len(s.layers), (positions - 1) * s.follows),) for name, s in shapes.items()}
        chunks[LLM] = chunks_of(given.get(LLM) or _cut_chain({LLM: shapes[LLM]}, positions)[LLM])
        for name in (name for name in shapes if name != LLM and not chained):
            chunks[name], widths[name] = _own_pipeline(name, plans.get(name, Plan()), grid, shapes[name])
    empty = set(range(positions)) - {chunk.position for part in chunks.values() for chunk in part}
    if empty:
        raise OptimusError(
            f"llm={plans[LLM]} leaves position {min(empty)} without layers under schedule={preset!r}. "
            "Give it at least one in Plan(layers=)."
        )
    return chunks


def _in_segments(grid: Grid, shapes: Shapes, plans: Mapping[str, Plan]) -> tuple[Chunks, int]:
    """A module with fewer layers than a lap has stages takes its first ones."""
    chunks, laps = {}, 0
    for name, count in segments(grid.pp, shapes, plans).items():
        positions, plan = count * grid.pp, plans.get(name, Plan())
        used = positions if name == LLM or plan.interleave else min(positions, shapes[name].last_cut + 1)
        counts = plan.layers or [*_cut_chain({name: shapes[name]}, used)[name], *[0] * (positions - used)]
        _check_counts(name, counts, shapes[name], positions)
        chunks[name], laps = chunks_of([*[0] * (laps * grid.pp), *counts]), laps + count
    return chunks, laps


def _in_units(grid: Grid, shapes: Shapes, plans: Mapping[str, Plan], widths: dict[str, int]) -> Chunks:
    chunks = {}
    if plans[LLM].layers is not None:
        _check_counts(LLM, plans[LLM].layers or (), shapes[LLM], len(plans[LLM].layers or ()))
    for name, span in spans(grid, shapes, plans).items():
        if name == LLM:
            cut = plans[LLM].layers or [*[0] * span.start, *_cut_chain({LLM: shapes[LLM]}, len(span))[LLM]]
            chunks[LLM] = chunks_of(cut)
        else:
            own, widths[name] = _own_pipeline(name, plans.get(name, Plan()), replace(grid, pp=len(span)), shapes[name])
            chunks[name] = tuple(replace(chunk, span=span) for chunk in own)
    return chunks


def _check_counts(name: str, counts: Sequence[int], shape: ModuleShape, positions: int) -> None:
    subject = f"{option(name)}=Plan(layers={counts})"
    if len(counts) != positions:
        raise OptimusError(f"{subject} has {len(counts)} entries, but pp x interleave makes {positions} positions.")
    if sum(counts) != len(shape.layers):
        hint = "" if len(shape.layers) > 1 or name == LLM else " (an Encoder without layers= counts as one)"
        raise OptimusError(f"{subject} adds up to {sum(counts)}, but there are {len(shape.layers)} layers{hint}.")
    if chunks_of(counts)[-1].start > shape.last_cut:
        raise OptimusError(
            f"{subject} cuts after layer {shape.last_cut}, but the model reads the output of that layer at its end. "
            f"Keep the last {len(shape.layers) - shape.last_cut} layers together."
        )


def _own_pipeline(name: str, plan: Plan, grid: Grid, shape: ModuleShape) -> tuple[tuple[Chunk, ...], int]:
    """An encoder's chunks and width under a plan of its own."""
    legal = encoder_grid(name, plan, grid, shape)
    parts = legal.pp or 1
    counts = plan.layers or _cut_chain({name: shape}, parts)[name]
    _check_counts(name, counts, shape, parts)
    if not all(counts):
        raise OptimusError(f"{option(name)}={plan} leaves a stage of the encoder without layers. Give each one.")
    return tuple(Chunk(c.start, c.stop, None, part, parts) for part, c in enumerate(chunks_of(counts))), legal.tp


def _check_contradictions(preset: str, plans: Mapping[str, Plan]) -> None:
    for name, plan in ((name, plan) for name, plan in plans.items() if name != LLM):
        allowed = {"balanced": Plan(layers=plan.layers), "first_stage": Plan()}
        allowed["dip"] = Plan(layers=plan.layers, interleave=plan.interleave)
        if plan != allowed.get(preset, plan):
            raise OptimusError(
                f"schedule={preset!r} contradicts {option(name)}={plan}, which asks for a grid of the encoder's own. "
                "Leave encoders= out, or use schedule='optimus'."
            )
        if preset not in allowed and plan.layers is not None and plan.pp is None:
            raise OptimusError(
                f"schedule={preset!r} contradicts {option(name)}={plan}, which asks for a cut along the LLM's "
                "pipeline. Add pp= for a pipeline of the encoder's own, or use schedule='balanced'."
            )


def _balanced(shapes: Shapes, given: Mapping[str, Sequence[int]], positions: int) -> Chunks:
    """The encoders' layers, the LLM's and the generators', as one chain."""
    if not given:
        counts = _cut_chain({name: shapes[name] for name in in_turn(shapes)}, positions)
        return {name: chunks_of(counts[name]) for name in shapes}
    if LLM not in given:
        raise OptimusError("encoders=Plan(layers=) cuts only a part of the chain. Give llm=Plan(layers=) too.")
    chunks = {name: chunks_of(counts) for name, counts in given.items()}
    entry, end = (chunks[LLM][index].position or 0 for index in (0, -1))
    # The modules that have no cut of their own share the positions that the LLM leaves free.
    for follows, free in ((False, range(max(1, entry))), (True, range(min(end + 1, positions - 1), positions))):
        if rest := {name: s for name, s in shapes.items() if name not in given and s.follows == follows}:
            cut = _cut_chain(rest, len(free))
            chunks |= {name: chunks_of([*[0] * free.start, *counts]) for name, counts in cut.items()}
    for name in (name for name in shapes if name != LLM and not shapes[name].follows):
        if (chunks[name][-1].position or 0) > entry:
            raise OptimusError(
                f"{option(name)}=Plan(layers={given[name]}) ends after the LLM starts, at position {entry}. "
                "Move the encoder's layers ahead of the LLM's."
            )
    return chunks


def _cut_chain(chain: Shapes, positions: int) -> dict[str, Sequence[int]]:
    """Each module's layer count per position, for the modules in a row."""
    links = [
        (name, start, start + 1 if start < shape.last_cut else len(shape.layers))
        for name, shape in chain.items()
        for start in range(shape.last_cut + 1)
    ]
    if len(links) < positions:
        raise OptimusError(
            f"There are {len(links)} layers to spread over {positions} pipeline positions. "
            "Lower Plan(pp=) or Plan(interleave=)."
        )
    lengths = partition([sum(chain[name].work(start, stop)) for name, start, stop in links], positions)
    counts = {name: [0] * positions for name in chain}
    for (name, start, stop), position in zip(
        links, (position for position, length in enumerate(lengths) for _ in range(length)), strict=True
    ):
        counts[name][position] += stop - start
    return dict(counts)
