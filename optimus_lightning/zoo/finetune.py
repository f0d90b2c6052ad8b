"""Fine-tunes a pretrained multimodal model on the batches of ``ChatDataModule``."""

import os
import re
from contextlib import suppress
from typing import Any, Literal

import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric

from optimus_lightning import internals
from optimus_lightning.checkpoint.provenance import portable
from optimus_lightning.checkpoint.saving import PORTABLE
from optimus_lightning.data.processors import loading
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.runtime.loss import IGNORED_LABEL
from optimus_lightning.strategy.strategy import OptimusStrategy
from optimus_lightning.zoo.reader import adamw_with_cosine_decay

_RATES = {"projector": 1e-3, "lora": 2e-4, "full": 1e-5}
_PROJECTOR = re.compile(r"(projector|connector|merger)[^.]*\.")
_DECODER_LAYER = re.compile(r"(language_model|text_model)\.(.*\.)?layers\.\d+\.")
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
        tune: What trains: the ``"projector"`` between encoder and LLM, ``"lora"`` adapters on the linear layers of
            the LLM's blocks, or the ``"full"`` model.
        lr: The peak learning rate. By default 1e-3, 2e-4 and 1e-5, in that order.
        lora_rank: The adapters' rank. Their alpha is twice that.
        gradient_checkpointing: Whether layers are recomputed in the backward pass.
        attn_implementation: As in Transformers. By default, the newest FlashAttention that is installed and that the
            model and the device can use, or else the model's own default.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        tune: Literal["projector", "lora", "full"] = "lora",
        lr: float | None = None,
        lora_rank: int = 16,
        gradient_checkpointing: bool = False,
        attn_implementation: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(name, str | os.PathLike):
            raise OptimusError(f"name takes a Hub name or a folder (model.name=NAME in a config), not {name!r}.")
        if tune not in tuple(_RATES):
            raise OptimusError(f"tune takes one of {', '.join(_RATES)}, not {tune!r}.")
        if lr is not None and not (isinstance(lr, int | float) and lr > 0):
            raise OptimusError(f"lr must be a positive number, not {lr!r}.")
        if not isinstance(gradient_checkpointing, bool):
            raise OptimusError(f"gradient_checkpointing takes true or false, not {gradient_checkpointing!r}.")
        if not isinstance(attn_implementation, str | None):
            raise OptimusError(f"attn_implementation takes a name, such as sdpa, not {attn_implementation!r}.")
        check_count("lora_rank", lora_rank)
        self.name = os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)  # An export reads it again.
        self.tune, self.lr, self.lora_rank = tune, lr or _RATES[tune], lora_rank
        self.gradient_checkpointing, self.attn_implementation = gradient_checkpointing, attn_implementation
        self.strict_loading = False
        self.model: Any = None
        # NaN stays NaN. With "disable", they would ignore weights.
        self.train_loss, self.val_loss = MeanMetric(nan_strategy=torch.nan), MeanMetric(nan_strategy=torch.nan)

    def configure_model(self) -> None:
        if self.model is not None:
            return
        with loading("model", self.name):
            model = self._load(by_shard=self._pipelined and self.trainer.strategy._settings.weights is not None)  # type: ignore[attr-defined]
        self._choose_attention(model)
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.tune == "lora":
            model = self._with_adapters(model)
        elif self.tune == "projector":
            for name, parameter in model.named_parameters():
                parameter.requires_grad = bool(_PROJECTOR.search(name))
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise OptimusError(f"{self.name} has no module named projector, connector or merger. Use another tune.")
        if self._precision == "bf16-mixed":  # Autocast would round a frozen weight in every pass.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else torch.bfloat16)
        self.model = model.train()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss, tokens = self._loss(batch), _supervised(batch)
        if not self._pipelined:  # A batch may have no labels, or reach nothing that trains, which DDP does not allow.
            trained = next(parameter for parameter in self.model.parameters() if parameter.requires_grad)
            loss = torch.where(tokens > 0, loss, 0.0) + 0 * trained.flatten()[0]
        self.train_loss.update(torch.where(tokens > 0, loss.detach(), 0.0), tokens)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: dict[str, Any], batch_idx: int) -> None:
        """Log once for each optimizer step, as a single batch may have few labels or none."""
        if not internals.should_accumulate(self.trainer.fit_loop)():
            self.train_loss.update(0.0, 0.0)  # With batch_scope="replica", most ranks have run no step.
            self.log("train/loss", self.train_loss.compute(), prog_bar=True, batch_size=len(batch["labels"]))
            self.train_loss.reset()

    def on_validation_start(self) -> None:
        self.val_loss.reset()  # After trainer.validate(), it holds inference tensors.

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        tokens = _supervised(batch)
        self.val_loss.update(torch.where(tokens > 0, self._loss(batch), 0.0), tokens)
        self.log("val/loss", self.val_loss, prog_bar=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return adamw_with_cosine_decay(self.trainer, [{"params": trained, "weight_decay": 0.0}], self.lr)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                checkpoint["state_dict"].pop(name, None)
        checkpoint[_SETTINGS] = self._settings()
        if not self._pipelined:  # which records the same by itself
            checkpoint[PORTABLE] = portable(self, self.trainer.datamodule)  # type: ignore[attr-defined]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint that was tuned in another way, whose weights non-strict loading would pass over."""
        for key, value in self._settings().items():
            if (saved := checkpoint.get(_SETTINGS, {}).get(key)) != value:
                cause = f"The checkpoint was trained with {key}={saved}, not {value}."
                raise OptimusError(f"{cause} Resume with the same, or export it and name that folder as the model.")

    @property
    def _pipelined(self) -> bool:
        return self._trainer is not None and isinstance(self.trainer.strategy, OptimusStrategy)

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
        return {"tune": self.tune} | ({"lora_rank": self.lora_rank} if self.tune == "lora" else {})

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

    def _with_adapters(self, model: Any) -> Any:
        import peft

        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        targets = [name for name in linear if _DECODER_LAYER.search(name)]
        if not targets:
            raise OptimusError(f"{self.name} has no language_model or text_model with layers. Use another tune.")
        config = peft.LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules=targets)
        return peft.get_peft_model(model, config)


def _supervised(batch: dict[str, Any]) -> Tensor:
    return (batch["labels"] != IGNORED_LABEL).sum()
