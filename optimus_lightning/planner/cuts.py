"""Each preset's placement of the layers on a grid."""

from collections.abc import Mapping, Sequence

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.partition import partition
from optimus_lightning.plan.placement import LLM, Chunk, Placement, chunks_of
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape
from optimus_lightning.planner.degrees import chain_widths, encoder_grid, option

Shapes = Mapping[str, ModuleShape]


def place(preset: str, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan]) -> Placement:
    """``plans`` holds the LLM's plan, and those that the user gave for encoders."""
    positions = grid.pp * interleave
    chained = preset in ("balanced", "first_stage")
    if chained:
        _check_chained(preset, plans)
    for name, plan in plans.items():
        if name != LLM and not chained and plan.layers is not None and plan.pp is None:
            raise OptimusError(
                f"schedule={preset!r} contradicts {option(name)}={plan}, which asks for a cut along the LLM's "
                "pipeline. Add pp= for a pipeline of the encoder's own, or use schedule='balanced'."
            )
    given = {name: plan.layers for name, plan in plans.items() if plan.layers and (chained or name == LLM)}
    for name, counts in given.items():
        _check_counts(name, counts, shapes[name], positions)
    widths = chain_widths(grid, shapes)
    if preset == "balanced":
        chunks = _balanced(shapes, given, positions)
    else:
        chunks = {name: (Chunk(0, len(shape.layers), 0),) for name, shape in shapes.items()}
        chunks[LLM] = chunks_of(given.get(LLM) or _cut_chain({LLM: shapes[LLM]}, positions)[LLM])
        for name in (name for name in shapes if name != LLM and not chained):
            chunks[name], widths[name] = _own_pipeline(name, plans.get(name, Plan()), grid, shapes[name])
    empty = set(range(positions)) - {chunk.position for part in chunks.values() for chunk in part}
    if empty:
        raise OptimusError(
            f"llm={plans[LLM]} leaves position {min(empty)} without layers under schedule={preset!r}. "
            "Give it at least one in Plan(layers=)."
        )
    return Placement(grid, interleave, chunks, {name: width for name, width in widths.items() if width > 1})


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


def _check_chained(preset: str, plans: Mapping[str, Plan]) -> None:
    for name, plan in plans.items():
        if name != LLM and plan != Plan(layers=plan.layers if preset == "balanced" else None):
            raise OptimusError(
                f"schedule={preset!r} contradicts {option(name)}={plan}, which asks for a grid of the encoder's own. "
                "Leave encoders= out, or use schedule='optimus'."
            )


def _balanced(shapes: Shapes, given: Mapping[str, Sequence[int]], positions: int) -> dict[str, tuple[Chunk, ...]]:
    """The encoders' layers and then the LLM's, as one chain."""
    encoders = {name: shape for name, shape in shapes.items() if name != LLM}
    if not given:
        counts = _cut_chain({**encoders, LLM: shapes[LLM]}, positions)
        return {name: chunks_of(counts[name]) for name in shapes}
    if LLM not in given:
        raise OptimusError("encoders=Plan(layers=) cuts only a part of the chain. Give llm=Plan(layers=) too.")
    chunks = {name: chunks_of(counts) for name, counts in given.items()}
    entry = chunks[LLM][0].position or 0
    rest = {name: shape for name, shape in encoders.items() if name not in given}
    if rest:
        # The encoders that have no cut of their own share the positions that the LLM leaves free.
        chunks |= {name: chunks_of(counts) for name, counts in _cut_chain(rest, max(1, entry)).items()}
    for name in encoders:
        if (chunks[name][-1].position or 0) > entry:
            raise OptimusError(
                f"{option(name)}=Plan(layers={given[name]}) ends after the LLM starts, at position {entry}. "
                "Move the encoder's layers ahead of the LLM's."
            )
    return {name: chunks[name] for name in shapes}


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
