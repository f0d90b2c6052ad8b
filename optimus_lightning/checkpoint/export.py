"""``export_checkpoint``."""

import os
import tempfile
from pathlib import Path
from typing import Literal

import torch

from optimus_lightning.checkpoint.folder import FILE_FORMAT, FORMAT_KEY, describe
from optimus_lightning.checkpoint.loading import Saved
from optimus_lightning.errors import OptimusError

_FORMATS = ("huggingface", "peft", "lightning")
DTYPES = ("float32", "bfloat16", "float16")


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: Literal["huggingface", "peft", "lightning"] = "huggingface",
    module: str | None = None,
    base: str | os.PathLike[str] | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    weights_only: bool = True,
) -> Path:
    """Convert a checkpoint in this process, on the CPU, and return the output's path.

    Args:
        checkpoint: A sharded checkpoint or an ordinary Lightning one, on any fsspec path.
        output: A local path that does not exist yet. It appears once it is complete.
        format: ``"huggingface"`` is a folder for ``from_pretrained``, with any adapters merged in. ``"peft"`` is a
            folder with the adapters alone. ``"lightning"`` is a single ``.ckpt`` file with all training state.
        module: The attribute path of the Hugging Face model, if the LightningModule has several.
        base: The folder or hub name of the model that training began with. It supplies what the checkpoint lacks:
            a config, a processor or frozen weights. By default, it is the one that the model was loaded from.
        dtype: The type of the weights. By default a model gets that of ``base``, and adapters keep their own.
        weights_only: False lets the checkpoint hold any Python object, and so run code.
    """
    if format not in _FORMATS:
        raise OptimusError(f"format={format!r} is unknown. Use one of: {', '.join(_FORMATS)}.")
    if dtype not in (None, *DTYPES):
        raise OptimusError(f"dtype={dtype!r} is unknown. Use one of: {', '.join(DTYPES)}.")
    if format == "lightning" and (module, base, dtype) != (None, None, None):
        raise OptimusError(
            "format='lightning' holds the whole state, so it takes neither module= nor base= nor dtype=."
        )
    if "://" in os.fspath(output):
        raise OptimusError(f"output must be a local path, not {output}.")
    target = Path(output).expanduser()
    if os.path.lexists(target) and (format == "lightning" or not target.is_dir() or any(target.iterdir())):
        raise OptimusError(f"{target} already exists. Remove it, or choose another output.")
    saved = Saved(checkpoint, weights_only)
    try:
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.absolute().parent) as scratch:
            draft = Path(scratch) / "export"
            if format == "lightning":
                with draft.open("wb") as file:
                    torch.save(saved.fetch(saved.checkpoint) | {FORMAT_KEY: FILE_FORMAT}, file)
            else:
                from optimus_lightning.checkpoint.pretrained import Pretrained  # it imports Transformers

                pretrained = Pretrained(saved, module, os.fspath(base) if base else None)
                (pretrained.write_adapters if format == "peft" else pretrained.write_model)(
                    draft, dtype and getattr(torch, dtype)
                )
            os.replace(draft, target)
    except OSError as error:
        raise OptimusError(f"Cannot export to {target}: {describe(error)}.") from error
    return target
