"""Reads single tensors from safetensors files, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from optimus_lightning.errors import OptimusError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class StoredTensors:
    """Only the files that hold a wanted tensor are downloaded or opened, unless a folder has no index."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.fspath(source)
        self._local = Path(self.source).expanduser()
        self.files = self._list()

    def read(self, key: str) -> Tensor:
        """The file is closed again each time, as the pages that were read would stay resident while it is mapped."""
        with self._open(self.files[key]) as file:
            try:
                return file.get_tensor(key)
            except SafetensorError as error:
                raise OptimusError(
                    f"Cannot read {key} from {self.files[key]} of weights={self.source!r}: {error}. "
                    "Check that the index and the files are of the same save."
                ) from None

    def _list(self) -> dict[str, str]:
        if self._local.is_file():
            given, self._local = self._local, self._local.parent
            if given.suffix == ".json":
                return _read_index(given)
            names = [given.name]
        elif (index := self._find(_INDEX)) is not None:
            return _read_index(index)
        elif self._find(_SINGLE) is not None:
            names = [_SINGLE]
        else:
            names = sorted(path.name for path in self._local.glob("*.safetensors"))
        if not names:
            raise OptimusError(f"weights={self.source!r} holds no .safetensors file.")
        files: dict[str, str] = {}
        for name in names:
            with self._open(name) as file:
                keys = file.keys()
            if twice := sorted(files.keys() & keys):
                raise OptimusError(
                    f"weights={self.source!r} has {twice[0]} in both {files[twice[0]]} and {name}, and no {_INDEX} "
                    "to choose between them. Name one file, or remove the other."
                )
            files.update(dict.fromkeys(keys, name))
        return files

    def _find(self, name: str) -> Path | None:
        if self._local.is_dir():
            return self._local / name if (self._local / name).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.source, name))
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise OptimusError(f"weights={self.source!r} is no folder, and no model on the Hub: {error}") from error

    def _open(self, name: str) -> safe_open:
        path = self._find(name)
        if path is None:
            raise OptimusError(f"weights={self.source!r} lacks {name}, which its index lists.")
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OptimusError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _read_index(index: Path) -> dict[str, str]:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"].items())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OptimusError(f"{index} is not a safetensors index with a weight_map: {error!r}.") from None
    for key, name in files.items():
        if not isinstance(name, str) or os.path.isabs(name) or ".." in Path(name).parts:
            raise OptimusError(f"{index} puts {key} in {name!r}, which is not the name of a file in its folder.")
    return files
