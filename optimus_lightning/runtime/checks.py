"""Runs the check of a division on a stage: the whole call and its microbatches, without gradients or dropout."""

from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from optimus_lightning.runtime.messages import StageOutput
from optimus_lightning.runtime.stage import Stage
from optimus_lightning.runtime.tools import Tools

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
_RATES = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}  # the position of dropout_p


class _WithoutDropout(TorchFunctionMode):
    """Eval mode would also hide whatever couples samples in training alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if (place := _RATES.get(func)) is not None and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        return func(*args, **kwargs | ({"dropout_p": 0.0} if place and "dropout_p" in kwargs else {}))


def run_checks(tools: Tools, chunk: int, checks: list[StageOutput]) -> list[StageOutput]:
    if not checks:
        return []
    with _disable_current_modes(), torch.compiler.set_stance("force_eager"), _WithoutDropout():
        return [check if check.job is None else Stage(tools, chunk, check).forward() for check in checks]
