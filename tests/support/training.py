"""Trains a module through a real Trainer, and the same samples as big batches in one process."""

from dataclasses import dataclass, field, replace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.model.parts import part_of

# For models as small as these, auto would settle on a baseline. This plan contradicts both.
OWN_SCHEDULE = {"encoders": Plan(pp=1)}


class Observer(pl.Callback):
    """Keeps what each optimizer step saw on this rank."""

    def __init__(self):
        self.gradients, self.parts, self.norms, self.metrics = [], {}, [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        held = {name: p for name, p in module.named_parameters() if not p.is_meta}
        self.gradients.append({name: p.grad if p.grad is None else p.grad.cpu().clone() for name, p in held.items()})
        self.parts = {name: part_of(p) for name, p in held.items()}
        self.norms.append(float(trainer.strategy.grad_norm()))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if len(self.metrics) < len(self.gradients):
            self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def pipelined(arguments):
    """Models this small fit on one rank, so ``auto`` gets a pipeline only by asking. It spans all ranks."""
    plan = arguments.get("llm", Plan())
    if arguments.get("schedule", "auto") != "auto" or not isinstance(plan, Plan) or plan != Plan(tp=plan.tp):
        return arguments
    stages, rest = divmod(dist.get_world_size(), plan.tp)
    return arguments if rest else arguments | {"llm": replace(plan, pp=stages)}


def make_trainer(strategy, device="cpu", **options):
    """``strategy`` is a string, a strategy, or the arguments of an OptimusStrategy.

    Arguments that leave ``pp`` open get a pipeline. For the automatic choice, pass the string or ``"llm": "auto"``.
    """
    world = dist.get_world_size()
    if isinstance(strategy, dict):
        strategy = pipelined(strategy)
        if device == "cuda":
            devices = [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(world)]
            strategy = strategy | {"parallel_devices": devices, "process_group_backend": dist.get_backend()}
        strategy = OptimusStrategy(**strategy)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"max_epochs": 1, "enable_model_summary": False, "use_distributed_sampler": False, **quiet}
    return pl.Trainer(
        strategy=strategy, accelerator=device, devices=world if device == "cpu" else 1, **defaults | options
    )


def staying_cut(trainer):
    """As under `optimus train`, a run then leaves each rank with its own share, at which a test can look."""
    if isinstance(trainer.strategy, OptimusStrategy):
        trainer.strategy._settings.used_afterwards = False
    return trainer


def loader(samples, collate, batch_size):
    """This rank's share. Shares may differ in size by one, so that no sample is repeated as padding."""
    return DataLoader(samples[dist.get_rank() :: dist.get_world_size()], batch_size, collate_fn=collate)


def windows(samples, batch_size, accumulate=1):
    size = dist.get_world_size() * batch_size * accumulate
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@dataclass
class Reference:
    module: pl.LightningModule
    gradients: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    losses: list = field(default_factory=list)


def one_process(module, batches, clip=None, device="cpu"):
    """Plain PyTorch, with one update for each batch."""
    reference = Reference(module.to(device))
    module.log = lambda *args, **kwargs: None
    configured = module.configure_optimizers()
    optimizer = configured["optimizer"] if isinstance(configured, dict) else configured
    for index, batch in enumerate(batches):
        optimizer.zero_grad()
        output = module.training_step(module.transfer_batch_to_device(batch, torch.device(device), 0), index)
        loss = output["loss"] if isinstance(output, dict) else output
        if loss.requires_grad:
            loss.backward()
        named = list(module.named_parameters())
        reference.gradients.append({name: p.grad if p.grad is None else p.grad.cpu().clone() for name, p in named})
        reference.norms.append(float(torch.nn.utils.get_total_norm([p.grad for _, p in named if p.grad is not None])))
        reference.losses.append(loss.item())
        if clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
        if isinstance(configured, dict):
            configured["lr_scheduler"]["scheduler"].step()
    module.cpu()
    return reference


def assert_close(actual, expected, tolerance, what):
    """The error is measured against the tensor's largest entry, so a wrong scale shows on small gradients too."""
    error, scale = (actual.double() - expected.double()).abs().max(), expected.abs().max()
    assert error <= tolerance * scale + tolerance * 1e-3, f"{what}: error {error:.2e} on a scale of {scale:.2e}"


@dataclass
class Run:
    trainer: pl.Trainer
    module: pl.LightningModule
    observer: Observer
    reference: Reference


def compare(build, samples, collate, strategy, batch_size=2, tolerance=2e-4, device="cpu", **options):
    """Check every step's gradients and norm, and the final weights, against one process."""
    module, observer = build(), Observer()
    trainer = make_trainer(strategy, device, callbacks=[observer, *options.pop("callbacks", [])], **options)
    staying_cut(trainer).fit(module, loader(samples, collate, batch_size))
    batches = [collate(window) for window in windows(samples, batch_size, trainer.accumulate_grad_batches)]
    # All ranks must have started from rank 0's weights.
    start = build()
    start.load_state_dict(trainer.strategy.broadcast(start.state_dict()))
    reference = one_process(start, batches, options.get("gradient_clip_val"), device)

    assert len(observer.gradients) == len(batches)
    for step, (held, expected) in enumerate(zip(observer.gradients, reference.gradients, strict=True)):
        for name, gradient in held.items():
            assert (gradient is None) == (expected[name] is None), f"step {step}: {name} has grad {gradient}"
            if gradient is not None:
                wanted = observer.parts[name].take(expected[name])
                assert_close(gradient, wanted, tolerance, f"step {step}, gradient of {name}")
        assert_close(torch.tensor(observer.norms[step]), torch.tensor(reference.norms[step]), tolerance, "norm")
    assert_same_weights(trainer, reference.module, tolerance)
    return Run(trainer, module, observer, reference)


def assert_same_weights(trainer, module, tolerance=2e-4):
    state, expected = trainer.strategy.full_state_dict(), module.state_dict()
    assert list(state) == (list(expected) if trainer.is_global_zero else [])
    for name, value in state.items():
        assert_close(value, expected[name], tolerance, f"final {name}")


def compare_unobserved(build, samples, collate, strategy, batch_size=2, tolerance=2e-5, **options):
    """With no hook that could read them, gradients are reduce-scattered. Only the final weights show them."""
    module, trainer = build(), make_trainer(strategy, **options)
    staying_cut(trainer).fit(module, loader(samples, collate, batch_size))
    batches = [collate(window) for window in windows(samples, batch_size, trainer.accumulate_grad_batches)]
    reference = one_process(build(), batches, options.get("gradient_clip_val"))
    assert_same_weights(trainer, reference.module, tolerance)
    return Run(trainer, module, None, reference)
