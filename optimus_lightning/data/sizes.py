"""How large a sample is for a model, from its text and its media's headers."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import Any, NamedTuple

from optimus_lightning import internals
from optimus_lightning.data.locations import Url
from optimus_lightning.data.media import audio_seconds, image_size
from optimus_lightning.data.processors import IMAGE_SIZE, is_gridded, is_tiled
from optimus_lightning.data.rows import naming
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.templates import Template
from optimus_lightning.planner.mix import Size

# Guesses, for a processor that comes without its model's config.
_PATCH, _ENCODER_SHARE = 14, 0.25
_UNKNOWN_IMAGE = 256  # tokens, for a processor that cannot tell
_UNFETCHED_IMAGE, _UNFETCHED_SECONDS = (IMAGE_SIZE, IMAGE_SIZE), 10.0


class _Item(NamedTuple):
    """The LLM's tokens for an image or clip, its tiles, and the encoder's tokens for all of them."""

    tokens: int
    tiles: int
    encoded: int


class Sizer:
    """``Sizer(load_processor(name))(sample)`` is the sample's whole size. Errors begin with its origin.

    It decodes no media and loads no weights.
    """

    def __init__(self, processor: Any) -> None:
        self.processor, self.template = processor, Template(processor)
        config = _config_of(processor)
        self._patch = getattr(getattr(config, "vision_config", None), "patch_size", None) or _PATCH
        self.shares = {name: _share(config, f"{name}_config") for name in ("vision", "audio")}

    def __call__(self, sample: Sample, fetch: bool = True) -> Size:
        """The sample's size. Without ``fetch``, media at URLs count as of one fixed size."""

        def read(header: Callable[[Any], Any], media: list[Any], guess: Any) -> list[Any]:
            return [guess if isinstance(each, Url) and not fetch else header(each) for each in media]

        with naming(sample.origin):
            kinds = Counter(map(self.template.kinds.get, self.template.tokenise(sample).ids))
            shapes = read(image_size, sample.images[: kinds["image"]], _UNFETCHED_IMAGE)
            seconds = read(audio_seconds, sample.audios[: kinds["audio"]], _UNFETCHED_SECONDS)
            found = {"vision": [self._image(*shape) for shape in shapes], "audio": list(map(self._clip, seconds))}
        items = {name: sum(item.tiles for item in each) for name, each in found.items() if each}
        each = {name: sum(item.encoded for item in found[name]) / count for name, count in items.items()}
        return Size(kinds[None] + sum(item.tokens for items in found.values() for item in items), items, each)

    def cost(self, size: Size) -> float:
        """The work that a sample of this size makes, counted in tokens of the LLM."""
        return size.tokens + sum(self.shares[name] * size.encoder_tokens(name) for name in size.items)

    @functools.lru_cache(maxsize=10_000)  # noqa: B019 (a process makes few Sizers)
    def _image(self, width: int, height: int) -> _Item:
        processor, images = self.processor, self.processor.image_processor
        if is_tiled(processor) and hasattr(processor, "replace_image_token"):  # Its own count lacks the separators.
            _, rows, columns = images.get_number_of_image_patches(height, width, {})
            tiles = rows * columns + 1
            patches = (images.max_image_size["longest_edge"] // self._patch) ** 2
            return _Item(_tiled_tokens(processor, processor.image_seq_len, rows, columns), tiles, tiles * patches)
        if not internals.count_media_tokens.get(processor):
            return _Item(_UNKNOWN_IMAGE, 1, _UNKNOWN_IMAGE)
        counts = internals.count_media_tokens(processor)(image_sizes=[[height, width]])
        tokens, patches = int(counts["num_image_tokens"][0]), int(counts["num_image_patches"][0])
        return _Item(tokens, 1, patches) if is_gridded(processor) else _Item(tokens, patches, tokens)

    def _clip(self, seconds: float) -> _Item:
        """A clip's size as in Qwen2-Audio, which halves a whole window's frames and pools those with sound in pairs."""
        extractor = self.processor.feature_extractor
        frames = min(ceil(round(seconds * extractor.sampling_rate) / extractor.hop_length), extractor.nb_max_frames)
        return _Item((frames + 1) // 4, 1, extractor.nb_max_frames // 2)


@functools.lru_cache(maxsize=256)
def _tiled_tokens(processor: Any, per_tile: int, rows: int, columns: int) -> int:
    text = processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
    return len(processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _config_of(processor: Any) -> Any:
    from transformers import AutoConfig

    with suppress(OSError, ValueError):
        if name := processor.tokenizer.name_or_path:
            return AutoConfig.from_pretrained(name)
    return None


def _share(config: Any, name: str) -> float:
    """The cost of an encoder's token, as a share of that of the LLM's."""

    def weights(part: Any) -> int:
        return (getattr(part, "depth", None) or part.num_hidden_layers) * part.hidden_size**2

    try:
        return weights(getattr(config, name)) / weights(config.get_text_config())
    except (AttributeError, TypeError):
        return _ENCODER_SHARE
