"""Fine-tunes a pretrained multimodal model on the batches of ``ChatDataModule``."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics import MeanMetric, SumMetric

from optimus_lightning import internals
from optimus_lightning.checkpoint.provenance import portable
from optimus_lightning.checkpoint.saving import PORTABLE
from optimus_lightning.data.processors import loading
from optimus_lightning.data.settings import check_positive, is_number
from optimus_lightning.data.survey import decoded
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import part_of
from optimus_lightning.planner.plan import check_count
from optimus_lightning.runtime.loss import IGNORED_LABEL
from optimus_lightning.strategy.resuming import KeepPlace
from optimus_lightning.strategy.strategy import OptimusStrategy
from optimus_lightning.zoo.parts import PARTS, Lora, part_named, train_whole, with_saved_adapter
from optimus_lightning.zoo.schedule import SCHEDULES, make_scheduler

_RATES = {"projector": 1e-3, "lora": 2e-4, "full": 1e-5}
_PARTS = {"projector": ("projector",), "lora": ("llm",), "full": PARTS}  # that train by default
_RANK = 16
_FLASH = {  # with the major compute capabilities on which each runs
    "flash_attention_3": (transformers.utils.is_flash_attn_3_available, (9,)),
    "flash_attention_2": (transformers.utils.is_flash_attn_2_available, range(8, 100)),
}
_SETTINGS = "fine_tune"  # in a checkpoint


class FineTune(LightningModule):
    """Fine-tunes a pretrained multimodal model of Transformers: its projector, LoRA adapters, or all of it.

    ``train/loss`` and ``val/loss`` are means over all ranks' supervised tokens. Checkpoints hold no frozen weights.
    Under ``OptimusStrategy(weights=name)``, the model is built on the meta device and each rank reads its own part.

    Args:
        name: A Hub name or folder.
        tune: How it trains: only the ``"projector"`` between encoder and LLM, ``"lora"`` adapters on the linear
            layers of the blocks, or ``"full"`` weights.
        parts: Which of ``"encoder"``, ``"projector"`` and ``"llm"`` train. By default the LLM under ``"lora"``, where
            a projector trains whole, and all under ``"full"``.
        lr: The peak learning rate. By default 1e-3, 2e-4 and 1e-5, in the order of ``tune``.
        encoder_lr, projector_lr: Those parts' own rates. By default, ``lr``.
        weight_decay: AdamW's, on matrices only.
        warmup: The number of steps over which the rate rises, or their share if it is below 1.
        schedule: How the rate goes on: ``"cosine"`` or ``"linear"`` down to 0, or ``"constant"``.
        lora_rank, lora_alpha, lora_dropout: As in peft. By default, alpha is twice the rank.
        lora_targets: The linear layers that get adapters, by the ends of their names, such as ``q_proj``.
        adapter: The folder or Hub name of a LoRA adapter to go on from. It has its own parts and ``lora_`` settings.
        val_answers: For how many held-out samples each validation prints a generated answer.
        answer_tokens: The most tokens of such an answer.
        gradient_checkpointing: Whether layers are recomputed in the backward pass.
        attn_implementation: As in Transformers. By default, the newest FlashAttention that is installed and that the
            model and the device can use, or else the model's own default.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        tune: Literal["projector", "lora", "full"] = "lora",
        parts: Sequence[str] | None = None,
        lr: float | None = None,
        encoder_lr: float | None = None,
        projector_lr: float | None = None,
        weight_decay: float = 0.0,
        warmup: float = 0.1,
        schedule: Literal["cosine", "linear", "constant"] = "cosine",
        lora_rank: int = _RANK,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: Sequence[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        val_answers: int = 0,
        answer_tokens: int = 48,
        gradient_checkpointing: bool = False,
        attn_implementation: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(name, str | os.PathLike):
            raise OptimusError(f"name takes a Hub name or a folder (model.name=NAME in a config), not {name!r}.")
        if tune not in tuple(_RATES):
            raise OptimusError(f"tune takes one of {', '.join(_RATES)}, not {tune!r}.")
        if os.path.isfile(os.path.join(name, "adapter_config.json")):
            raise OptimusError(f"{name} is an adapter. Pass it as model.adapter, and its model as model.name.")
        _check_optimizer(
            {"lr": lr, "encoder_lr": encoder_lr, "projector_lr": projector_lr}, weight_decay, warmup, schedule
        )
        if not isinstance(gradient_checkpointing, bool):
            raise OptimusError(f"gradient_checkpointing takes true or false, not {gradient_checkpointing!r}.")
        if not isinstance(attn_implementation, str | None):
            raise OptimusError(f"attn_implementation takes a name, such as sdpa, not {attn_implementation!r}.")
        check_count("val_answers", val_answers, 0)
        check_count("answer_tokens", answer_tokens)
        self.parts = _checked_parts(parts, tune, adapter)
        self.lora = _checked_lora(tune, adapter, lora_rank, lora_alpha, lora_dropout, lora_targets)
        self.name = os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)  # An export reads it again.
        self.tune, self.lr, self.adapter = tune, lr or _RATES[tune], adapter and os.fspath(adapter)
        self.rates = {"encoder": encoder_lr, "projector": projector_lr}
        self.weight_decay, self.warmup, self.schedule = weight_decay, warmup, schedule
        self.val_answers, self.answer_tokens = val_answers, answer_tokens
        self.gradient_checkpointing, self.attn_implementation = gradient_checkpointing, attn_implementation
        self.strict_loading = False
        self.model: Any = None
        # NaN stays NaN. A mean that takes weights looks for it, and so would wait for the device in every batch.
        self.loss_sum, self.targets = SumMetric(nan_strategy="disable"), SumMetric(nan_strategy="disable")
        self.val_loss = MeanMetric(nan_strategy=torch.nan)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit":  # It asks for the number of steps, after which Lightning restores no loader's place.
            KeepPlace.attach(self.trainer)
        if stage == "fit" and "llm" not in self.parts and getattr(data, "kinds", None) == set():
            cause = f"Only the {' and the '.join(self.parts)} would train, but no row has an image, a clip or a video."
            raise OptimusError(f"{cause} Name their field with data.columns, or use another tune.")
        if self.val_answers and not (hasattr(data, "val_prompts") and data.val_prompts(1)):
            raise OptimusError("val_answers needs held-out rows of a ChatDataModule. Set data.val_size or val_path.")

    def configure_model(self) -> None:
        if self.model is not None:
            return
        with loading("model", self.name):
            model = self._load(by_shard=self._pipelined and self.trainer.strategy._settings.weights is not None)  # type: ignore[attr-defined]
        self._choose_attention(model)
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.adapter:
            model = with_saved_adapter(model, self.adapter)
        elif self.tune == "lora":
            model = self.lora.wrap(model, self.parts)
        else:
            train_whole(model, self.parts)
        trained = {part_named(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
        if lacking := [part for part in self.parts if part not in trained and self.parts != PARTS and not self.adapter]:
            raise OptimusError(f"No weight of {self.name} would train as its {lacking[0]}. Use another tune or parts.")
        if idle := [part for part, rate in self.rates.items() if rate and part not in trained]:
            raise OptimusError(f"{idle[0]}_lr is set, but the {idle[0]} does not train. Add it to parts.")
        if self._precision == "bf16-mixed":  # Autocast would round a frozen weight in every pass.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else torch.bfloat16)
        self.model = model.train()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss, tokens = self._loss(batch), _supervised(batch)
        if not self._pipelined:  # A batch may have no labels, or reach nothing that trains, which DDP does not allow.
            trained = next(parameter for parameter in self.model.parameters() if parameter.requires_grad)
            loss = torch.where(tokens > 0, loss, 0.0) + 0 * trained.flatten()[0]
        self.loss_sum.update(torch.where(tokens > 0, loss.detach().float() * tokens, 0.0))
        self.targets.update(tokens)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: dict[str, Any], batch_idx: int) -> None:
        """Log once for each optimizer step, as a single batch may have few labels or none."""
        if not internals.should_accumulate(self.trainer.fit_loop)():
            loss, targets = map(_drained, (self.loss_sum, self.targets))
            self.log("train/loss", loss / targets, prog_bar=True, batch_size=len(batch["labels"]))

    def on_validation_start(self) -> None:
        self.val_loss.reset()  # After trainer.validate(), it holds inference tensors.

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        tokens = _supervised(batch)
        self.val_loss.update(torch.where(tokens > 0, self._loss(batch), 0.0), tokens)
        self.log("val/loss", self.val_loss, prog_bar=True, batch_size=len(batch["labels"]))
        if batch_idx == 0 and self.val_answers and self._is_cut:  # Only a step can reach the other ranks' layers.
            self._print_answers(use_cache=False)

    def on_validation_end(self) -> None:
        if self.val_answers and not self._is_cut:
            with self.trainer.precision_plugin.forward_context():
                self._print_answers(use_cache=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                rate, decay = self.rates.get(part_named(name)) or self.lr, self.weight_decay * (parameter.ndim > 1)
                groups.setdefault((rate, decay), []).append(parameter)
        options = [{"params": own, "lr": rate, "weight_decay": decay} for (rate, decay), own in groups.items()]
        optimizer = torch.optim.AdamW(options, lr=self.lr)
        scheduler = make_scheduler(optimizer, self.schedule, self.warmup, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                checkpoint["state_dict"].pop(name, None)
        checkpoint[_SETTINGS] = self._settings() | self._optimizer_settings()
        if not self._pipelined:  # which records the same by itself
            checkpoint[PORTABLE] = portable(self, self.trainer.datamodule)  # type: ignore[attr-defined]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint of other settings. Loading would pass over its weights, or put its rates back."""
        earlier, fits = checkpoint.get(_SETTINGS, {}), self._trainer is not None and self.trainer.state.fn == "fit"
        for key, value in (self._settings() | (self._optimizer_settings() if fits else {})).items():
            # Earlier releases saved only how it was tuned, and the rank.
            if (saved := earlier.get(key, None if key in ("tune", "lora_rank") else value)) != value:
                cause = f"The checkpoint was trained with {key}={saved}, not {value}."
                raise OptimusError(f"{cause} Resume with the same, or export it and name that folder as the model.")

    @property
    def _pipelined(self) -> bool:
        return self._trainer is not None and isinstance(self.trainer.strategy, OptimusStrategy)

    @property
    def _is_cut(self) -> bool:
        return any(parameter.is_meta or part_of(parameter).split for parameter in self.model.parameters())

    @property
    def _precision(self) -> str:
        return "32-true" if self._trainer is None else str(self.trainer.precision)

    def _choose_attention(self, model: Any) -> None:
        if self.attn_implementation is not None:
            try:
                return model.set_attn_implementation(self.attn_implementation)
            except (ValueError, ImportError) as error:
                raise OptimusError(f"attn_implementation={self.attn_implementation} cannot be used: {error}") from error
        if "16" not in self._precision or self.trainer.strategy.root_device.type != "cuda":
            return
        generation, _ = torch.cuda.get_device_capability(self.trainer.strategy.root_device)
        for name, (is_installed, generations) in _FLASH.items():
            if generation in generations and is_installed():
                with suppress(ValueError, ImportError):  # the model does not support it
                    return model.set_attn_implementation(name)

    def _settings(self) -> dict[str, Any]:
        lora = self.lora
        adapters = {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_targets": lora.targets}
        return {"tune": self.tune, "parts": list(self.parts)} | (adapters if self.tune == "lora" else {})

    def _optimizer_settings(self) -> dict[str, Any]:
        rates = {f"{part}_lr": rate for part, rate in self.rates.items()}
        return {"lr": self.lr, **rates, "weight_decay": self.weight_decay}

    def _print_answers(self, use_cache: bool) -> None:
        trainer: Any = self.trainer
        data = trainer.datamodule
        for inputs, expected in data.val_prompts(self.val_answers) if trainer.is_global_zero else ():
            inputs = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(inputs))
            options = {"max_new_tokens": self.answer_tokens, "do_sample": False, "use_cache": use_cache}
            tokens, length = self.model.generate(**inputs, **options)[0].tolist(), inputs["input_ids"].shape[1]
            texts = {"Prompt": tokens[:length], "  Expected": expected, "  Generated": tokens[length:]}
            rank_zero_info("\n".join(f"{title}: {decoded(ids, data.processor)}" for title, ids in texts.items()))

    def _loss(self, batch: dict[str, Any]) -> Tensor:
        return self.model(**{**batch, "use_cache": False}).loss

    def _load(self, by_shard: bool) -> Any:
        kind: Any = transformers.AutoModelForMultimodalLM
        if not by_shard:
            return kind.from_pretrained(self.name, dtype="auto" if self._precision == "bf16-mixed" else torch.float32)
        with torch.device("meta"):
            model = kind.from_config(transformers.AutoConfig.from_pretrained(self.name), dtype=torch.float32)
        with suppress(OSError):  # It names the tokens that end an answer, which an export must keep.
            model.generation_config = transformers.GenerationConfig.from_pretrained(self.name)
        return model


def _check_optimizer(rates: dict[str, Any], weight_decay: Any, warmup: Any, schedule: Any) -> None:
    for key, rate in rates.items():
        if rate is not None:
            check_positive(key, rate)
    if not is_number(weight_decay):
        raise OptimusError(f"weight_decay must be a number of at least 0, not {weight_decay!r}.")
    if not is_number(warmup) or (warmup >= 1 and not isinstance(warmup, int)):
        raise OptimusError(f"warmup takes a number of steps or a share below 1, not {warmup!r}.")
    if schedule not in SCHEDULES:
        raise OptimusError(f"schedule takes one of {', '.join(SCHEDULES)}, not {schedule!r}.")


def _names(key: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise OptimusError(f"{key} takes a list of names, not {given!r}.")
    return sorted(names)


def _checked_parts(parts: Any, tune: str, adapter: Any) -> tuple[str, ...]:
    if parts is None:
        return _PARTS[tune]
    if tune == "projector" or adapter is not None:
        raise OptimusError("tune=projector and adapter= say which parts train. Leave parts out, or use tune=full.")
    if unknown := [name for name in _names("parts", parts) if name not in PARTS]:
        raise OptimusError(f"parts takes some of {', '.join(PARTS)}, not {unknown[0]}.")
    return tuple(part for part in PARTS if part in _names("parts", parts))


def _checked_lora(tune: str, adapter: Any, rank: int, alpha: Any, dropout: Any, targets: Any) -> Lora:
    check_count("lora_rank", rank)
    if not isinstance(adapter, str | os.PathLike | None):
        raise OptimusError(f"adapter takes a folder or a Hub name, not {adapter!r}.")
    if alpha is not None:
        check_positive("lora_alpha", alpha)
    if not (is_number(dropout) and dropout < 1):
        raise OptimusError(f"lora_dropout must be at least 0 and below 1, not {dropout!r}.")
    given = [
        key for key, value in {"lora_alpha": alpha, "lora_dropout": dropout, "lora_targets": targets}.items() if value
    ]
    if tune != "lora" and (given or adapter):
        raise OptimusError(f"{given[0] if given else 'adapter'} needs tune=lora, not {tune}.")
    if tune != "lora" and rank != _RANK:  # A sweep over tune may set it for all jobs.
        rank_zero_warn(f"lora_rank={rank} has no effect with tune={tune}.")
    if adapter and (given or rank != _RANK):
        raise OptimusError(f"The adapter has its own {given[0] if given else 'lora_rank'}. Leave that out.")
    return Lora(rank, alpha or 2 * rank, dropout, None if targets is None else _names("lora_targets", targets))


def _drained(metric: SumMetric) -> Tensor:
    metric.update(0.0)  # With batch_scope="replica", most ranks have run no step.
    total = metric.compute()
    metric.reset()
    return total


def _supervised(batch: dict[str, Any]) -> Tensor:
    return (batch["labels"] != IGNORED_LABEL).sum()
