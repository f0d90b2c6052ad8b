"""What to change when no plan fits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf, lcm

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.mix import Mix
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.profile import Profile
from optimus_lightning.plan.workload import Work
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.prices import Prices
from optimus_lightning.planner.search import GIB, Findings, search

_DOUBLINGS = 7


def no_fit(job: Job, fixed: Mapping[str, Fixed], found: Mapping[str, Findings], rejected: Mapping[str, str]) -> str:
    """Each change that it names has been planned, and fits."""
    name = min(found, key=lambda name: found[name].least_bytes)
    needed, usable = found[name].least_bytes, job.cluster.usable_bytes
    if needed == inf:
        return f"No plan is possible. Under {name}: {rejected[name]}"
    changes: list[str] = []
    for alternatives in _changes(job, fixed[name]):
        fitting = (text for text, other, given in alternatives if _fits(other, given, name))
        changes += filter(None, [next(fitting, None)])
    advice = "".join(f"\n  - {change}" for change in changes)
    return (
        f"Nothing fits: {(needed - usable) / GIB:.1f} GiB a device are missing. The leanest plan, under {name}, needs "
        f"{needed / GIB:.1f} GiB, and {usable / GIB:.1f} of the {job.cluster.memory_gib:g} can be used. "
        + (f"Any one of these changes would fit:{advice}" if changes else "No single change makes up for that.")
    )


def _fits(job: Job, fixed: Fixed, schedule: str) -> bool:
    try:
        return bool(search(Prices(job), fixed, schedule, 1).trials)
    except OptimusError:  # the fixed degrees do not suit so many devices
        return False


def _changes(job: Job, fixed: Fixed) -> Iterator[list[tuple[str, Job, Fixed]]]:
    """Of each list, only the first that fits is worth naming."""
    if fixed != Fixed():
        yield [("leave llm=, encoders= and microbatch_size= to the search", job, Fixed())]
    node = job.cluster.devices_per_node
    larger = (job.devices * 2**power for power in range(1, _DOUBLINGS))
    counts = [count if count <= node else -(-count // node) * node for count in larger]
    yield [
        (f"devices={count}{f' batch={total}' * (total != job.batch)}", replace(job, devices=count, batch=total), fixed)
        for count in counts
        for total in dict.fromkeys((job.batch, lcm(job.batch, count)))
    ]
    if job.precision.weight > 2 and job.profile.device == "analytic":
        halved = replace(job, profile=Profile.analytic(job.cluster, "bf16-true", job.shapes))
        yield [("precision=bf16-true", halved, fixed)]
    if not job.recompute:
        yield [("recompute=true, for a model that checkpoints its layers", replace(job, recompute=True), fixed)]
    llm = job.shapes[LLM]
    if any(bulk.trained for bulk in llm.bulk):
        *layers, head = (Work(work.forward, work.forward) for work in (*llm.layers, llm.head))
        *bulks, shared = (bulk._replace(trained=0.0) for bulk in (*llm.bulk, llm.shared))
        frozen = {**job.shapes, LLM: replace(llm, layers=tuple(layers), bulk=tuple(bulks), head=head, shared=shared)}
        yield [("freeze the LLM, or train it through LoRA", replace(job, shapes=frozen), fixed)]
    longest, shorter = max(size.tokens for size in job.mix.samples), []
    for limit in filter(None, (longest // 2, longest // 4)):
        mix = Mix(tuple(replace(size, tokens=min(size.tokens, limit)) for size in job.mix.samples))
        shorter.append((f"samples of at most {limit} tokens", replace(job, mix=mix), fixed))
    yield shorter
