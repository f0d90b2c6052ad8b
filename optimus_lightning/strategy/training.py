"""Takes Lightning's training batches one by one, and runs their steps in order or a whole window at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from optimus_lightning.distributed.consensus import Attempt, combine
from optimus_lightning.errors import OptimusError
from optimus_lightning.model import host_values
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.sizes import Guess
from optimus_lightning.model.state import apply_changes
from optimus_lightning.model.trees import Function
from optimus_lightning.runtime.engine import Engine, Outcome, Progress
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.rounds import Rounds
from optimus_lightning.runtime.step import Step
from optimus_lightning.strategy.logs import Logs, merged
from optimus_lightning.strategy.lookahead import Lookahead, announced, works_ahead
from optimus_lightning.strategy.order import ModuleWatch, needs_results
from optimus_lightning.strategy.settings import Settings


class _Batch(NamedTuple):
    data: Any
    steps: list[Step]


class Training:
    """The training batches of one fit. After a window's last batch, ``outcome`` is that window's."""

    def __init__(self, engine: Engine, settings: Settings, logs: Logs, signal: Callable[[], int]) -> None:
        self._module: pl.LightningModule = engine.spec.root  # type: ignore[assignment]
        self._engine, self._settings, self._signal = engine, settings, signal
        self._logs, self._lookahead = logs, Lookahead(engine.tools.seeder)
        self._rounds: Rounds | None = None
        self._open: list[_Batch] = []
        self._output: Any = None
        self.outcome: Outcome | None = None
        self._watch: ModuleWatch | None = None
        self._batches = self._windows = 0
        self._overlapping = self._ordered = False
        self._changed, self._independent = False, False  # in this window, and in the last one

    @property
    def loads(self) -> bool:
        """Whether this rank's batches count."""
        return not (self._settings.by_replica and self._engine.groups.replica_rank)

    def abandon(self) -> None:
        """End a window that has broken off."""
        batches, self._open, self._rounds, self._watch = self._open, [], None, None
        for step in (step for batch in reversed(batches) for step in batch.steps):
            step.abandon()
            self._logs.take(step)

    def step(self, run: Function, args: tuple[Any, ...], last: bool, seed: int, profiler: Profiler) -> Any:
        """Return the step's output. A batch that is left open for the window's ``last`` repeats the latest one."""
        try:
            with self._engine.active(training=True):
                finished = self._advance(run, args, last, seed, profiler)
        except BaseException:
            self.abandon()
            raise
        for batch in finished:
            self._publish(batch)
        return torch.zeros((), device=self._engine.tools.device) if self._output is None else self._output

    def _advance(self, run: Function, args: tuple[Any, ...], last: bool, seed: int, profiler: Profiler) -> list[_Batch]:
        """Start a batch, and return those that have ended."""
        engine, trainer, attempt = self._engine, self._module.trainer, Attempt()
        rounds = self._rounds or self._open_window(profiler)
        rounds.profiler, self.outcome, self._batches = profiler, None, self._batches + 1
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        earlier, self._open = self._open, [*self._open, batch := _Batch(args[0], [])]
        with attempt.guard(), self._watching(by_hooks=True) as before:
            self._start(batch, lambda data: run(data, *args[1:]), mix(seed, trainer.global_rank, batches), rounds, last)
        progress = Progress(batches, trainer.is_last_batch or batches == trainer.num_training_batches)
        in_order = self._changed or not self._overlapping or any(isinstance(s.waiting, str) for s in batch.steps)
        agreed = engine.agree(attempt, progress, _steps(self._open), in_order)
        if not (last or agreed.in_order):
            return []
        calls, running = agreed.calls, self._open
        if agreed.in_order and earlier:
            self._run_as_before(earlier, before, rounds)
            calls, running = False, [batch]
        self._overlapping &= not agreed.in_order
        with self._watching(by_hooks=False):
            if last:
                self.outcome = engine.finish(rounds, _steps(running), calls, self._foresee())
            else:
                rounds.run(_steps(running), calls, reducing=False)
        if last:
            self._close_window()
        for line in engine.new_notices(rounds):
            rank_zero_info(f"Optimus: {line}")
        finished, self._open = self._open, []
        return finished

    def _foresee(self) -> list[Guess] | None:
        """The next window's sizes, for the scheduler. Only a search is worth reading ahead in the loader's stead."""
        engine, trainer = self._engine, self._module.trainer
        one_round = self._overlapping or trainer.accumulate_grad_batches == 1
        if not (engine.scheduler.searches or (engine.scheduler.plans_ahead and one_round and works_ahead(trainer))):
            return None
        if self._settings.split is not None or not self.loads:
            return []
        if (told := announced(trainer, engine.spec)) is not None:
            return told
        return [Guess.of(batch, engine.spec) for batch in self._lookahead.peek(trainer)]

    def _open_window(self, profiler: Profiler) -> Rounds:
        trainer = self._module.trainer
        self._rounds = self._engine.open_window(profiler, trainer.accumulate_grad_batches)
        self._rounds.signal = self._signal
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            self._rounds.loss_scale = scaler.get_scale()
        reader = needs_results(trainer) if trainer.accumulate_grad_batches > 1 else None
        if reader is not None:
            self._say(reader)
        wanted = self._independent and not (reader or self._ordered or torch.are_deterministic_algorithms_enabled())
        self._overlapping, self._changed, self._batches, self._watch = wanted, False, 0, None
        self._logs.deferring = wanted or self._settings.by_replica or self._settings.split is not None
        return self._rounds

    def _close_window(self) -> None:
        """The first window may set things up. A change in an overlapped one shows that its checks are not enough."""
        if self._changed and self._windows:
            self._say("the step or a hook changes the module between them")
        self._ordered |= self._changed and self._independent
        if self._batches > 1:
            self._independent, self._windows = not self._changed, self._windows + 1
        self._rounds = self._watch = None

    def _say(self, reason: str) -> None:
        self._engine.tools.shortcuts.say(f"The batches of a window run one by one, as {reason}.")

    @contextmanager
    def _watching(self, by_hooks: bool) -> Iterator[ModuleWatch | None]:
        """Note what a step changes in the module, and ``by_hooks`` what has changed since the last batch."""
        if self._module.trainer.accumulate_grad_batches == 1:
            yield None
            return
        watch = self._watch or ModuleWatch(self._module, self._engine.tools.modes)
        self._changed |= by_hooks and watch.changed(by_step=False)
        yield watch
        self._changed |= watch.changed(by_step=True)
        self._watch = ModuleWatch(self._module, self._engine.tools.modes) if watch.changed(by_step=False) else watch

    def _start(self, batch: _Batch, run: Function, seed: int, rounds: Rounds, last: bool) -> None:
        if not self.loads:
            return
        data, option, split = batch.data, self._settings.loss_weight, self._settings.split
        # The loader may refill a batch's tensors, for the next batch or when it is read ahead.
        if (self._overlapping and not last) or self._engine.scheduler.searches:
            with host_values.reading():
                data = deepcopy(data)
        sub_batches = [data] if split is None else split(data)
        if not isinstance(sub_batches, list | tuple | Iterator):
            raise OptimusError(f"Layout(split=) must return a list of sub-batches, not {sub_batches!r:.80}.")
        for index, sub_batch in enumerate(sub_batches):
            function = partial(run, sub_batch)
            batch.steps.append(Step(self._engine.tools, function, sub_batch, mix(seed, index), True, option))
            rounds.start(batch.steps[-1])

    def _run_as_before(self, batches: list[_Batch], watch: ModuleWatch | None, rounds: Rounds) -> None:
        """Finish the open batches on the module as they left it, before a hook or a later step changed it."""
        assert watch is not None
        changes = watch.snapshot.changes()
        watch.snapshot.restore()
        self._engine.read_state()
        rounds.run(_steps(batches), calls=False, reducing=False)
        apply_changes(changes, watch.snapshot.containers)
        self._engine.read_state()

    def _publish(self, batch: _Batch) -> None:
        """Log for a batch that has ended. A rank that has run no step logs as another has, to match its collectives."""
        groups, output = self._engine.groups, _joined(batch.steps, self._engine.tools.device)
        sub_batches = [(_weight(step), self._logs.take(step)) for step in batch.steps]
        entries = sub_batches[0][1] if len(sub_batches) == 1 else merged(sub_batches)
        if self._settings.by_replica or self._settings.split is not None:
            own = [([entry.for_others() for entry in entries], float(_loss(output)))] if batch.steps else []
            if self._settings.split is None:
                first = groups.balance_rank - groups.replica_rank
                offered = self._engine.transport.exchange(own, "share its logs")[first]
            else:
                offered = combine(own, lambda offers: next(filter(None, offers), []), groups.host_world)
            if offered and not batch.steps:
                entries, output = offered[0][0], output + offered[0][1]
        self._logs.replay(entries, batch.data)
        self._output = output


def _steps(batches: list[_Batch]) -> list[Step]:
    return [step for batch in batches for step in batch.steps]


def _weight(step: Step) -> float:
    return 1.0 if step.weight is None else step.weight


def _loss(output: Any) -> Tensor:
    return output["loss"] if isinstance(output, Mapping) else output


def _joined(steps: list[Step], device: torch.device) -> Any:
    """A batch's output. That of a split one is its last sub-batch's, with the weighted mean of their losses."""
    if len(steps) == 1:
        return steps[0].output
    weighted = [(_weight(step), _loss(step.output)) for step in steps if step.weight != 0]
    loss = sum((weight * loss for weight, loss in weighted), torch.zeros((), device=device))
    loss = loss / (sum(weight for weight, _ in weighted) or 1.0)
    return {**steps[-1].output, "loss": loss} if steps and isinstance(steps[-1].output, Mapping) else loss
