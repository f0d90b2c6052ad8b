"""How large a sample is for a model, from its text and its media's headers."""

import functools
from contextlib import suppress
from math import ceil, inf
from typing import Any, NamedTuple

from optimus_lightning import internals
from optimus_lightning.data.faults import naming
from optimus_lightning.data.locations import Url
from optimus_lightning.data.media import audio_seconds, image_size
from optimus_lightning.data.processors import IMAGE_SIZE, for_videos, is_gridded, is_tiled, padded_size
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.settings import Settings
from optimus_lightning.data.templates import Template
from optimus_lightning.data.video import video_metadata
from optimus_lightning.planner.mix import Size

# Guesses, for a processor that comes without its model's config.
_PATCH, _ENCODER_SHARE = 14, 0.25
_UNKNOWN_IMAGE = 256  # tokens, for a processor that cannot tell
_UNFETCHED_IMAGE, _UNFETCHED_SECONDS = (IMAGE_SIZE, IMAGE_SIZE), 10.0


class _Item(NamedTuple):
    """The LLM's tokens for an image, a clip or a video, its tiles, and the encoder's tokens for all of them."""

    tokens: int
    tiles: int
    encoded: int


class Sizer:
    """Called with a sample, it gives the whole size. It decodes no media, and its errors begin with the origin."""

    def __init__(self, processor: Any, settings: Settings) -> None:
        self.processor = for_videos(processor, settings.video_fps, settings.video_frames)
        self.settings, self.template = settings, Template(processor, settings.last_turn_only)
        config = _config_of(processor)
        self._patch = getattr(getattr(config, "vision_config", None), "patch_size", None) or _PATCH
        self.shares = {name: _share(config, f"{name}_config") for name in ("vision", "audio")}

    def __call__(self, sample: Sample, fetch: bool = True) -> Size:
        """The sample's size. Without ``fetch``, media at URLs count as of one fixed size."""
        found: dict[str, list[_Item]] = {"vision": [], "audio": []}
        with naming(sample.origin, ValueError):
            tokens, media = self.template.tokenise(sample), {kind: iter(each) for kind, each in sample.media.items()}
            length = len(tokens.ids) - len(tokens.items)
            for kind, text in tokens.items:
                found["audio" if kind == "audio" else "vision"].append(self._item(kind, next(media[kind]), fetch))
                if kind == "video":  # Its placeholder may include its neighbours.
                    length += _length(self.processor, text.replace(self.processor.video_token, ""))
        items = {name: sum(item.tiles for item in each) for name, each in found.items() if each}
        each = {name: sum(item.encoded for item in found[name]) / count for name, count in items.items()}
        return Size(length + sum(item.tokens for some in found.values() for item in some), items, each)

    def is_too_long(self, sample: Sample) -> bool:
        """Whether training would cut it or leave it out. No URL is fetched."""
        tokens, clips = self(sample, fetch=False).tokens, (clip for clip in sample.audios if not isinstance(clip, Url))
        return tokens > (self.settings.max_length or tokens) or any(
            self.outlasts(audio_seconds(clip)) for clip in clips
        )

    def outlasts(self, seconds: float) -> bool:
        """Whether a clip is longer than the audio encoder's window."""
        extractor = self.processor.feature_extractor
        return round(seconds * extractor.sampling_rate) > getattr(extractor, "n_samples", inf)

    def cost(self, size: Size) -> float:
        """The work that a sample of this size makes, counted in tokens of the LLM."""
        return size.tokens + sum(self.shares[name] * size.encoder_tokens(name) for name in size.items)

    def _item(self, kind: str, source: Any, fetch: bool) -> _Item:
        guess = not fetch and isinstance(source[0] if isinstance(source, list) else source, Url)
        if kind == "audio":
            return self._clip(_UNFETCHED_SECONDS if guess else audio_seconds(source))
        if kind == "image" or guess:
            return self._image(*padded_size(self.processor, _UNFETCHED_IMAGE if guess else image_size(source)))
        return self._video(video_metadata(source, self.settings.video_fps, self.settings.video_frames))

    def _video(self, about: dict[str, Any]) -> _Item:
        from transformers.video_utils import VideoMetadata

        processor, frames = self.processor, len(about["frames_indices"])
        if is_tiled(processor):  # A frame is a tile, with its time in words.
            text = processor.replace_video_token({"video_metadata": [VideoMetadata(**about)]}, 0)
            return _Item(_length(processor, text), frames, frames * self._tile_patches())
        if not is_gridded(processor):
            return _Item(*(frames * each for each in self._image(about["width"], about["height"])))
        counts = internals.count_media_tokens(processor)(video_sizes=[[frames, about["height"], about["width"]]])
        tokens = int(counts["num_video_tokens"][0])
        videos = processor.video_processor
        return _Item(tokens, ceil(frames / videos.temporal_patch_size), tokens * videos.merge_size**2)

    @functools.lru_cache(maxsize=10_000)  # noqa: B019 (a process makes few Sizers)
    def _image(self, width: int, height: int) -> _Item:
        processor, images = self.processor, self.processor.image_processor
        if is_tiled(processor) and hasattr(processor, "replace_image_token"):  # Its own count lacks the separators.
            _, rows, columns = images.get_number_of_image_patches(height, width, {})
            tiles = rows * columns + 1
            return _Item(
                _tiled_tokens(processor, processor.image_seq_len, rows, columns), tiles, tiles * self._tile_patches()
            )
        if not internals.count_media_tokens.get(processor):
            return _Item(_UNKNOWN_IMAGE, 1, _UNKNOWN_IMAGE)
        counts = internals.count_media_tokens(processor)(image_sizes=[[height, width]])
        tokens, patches = int(counts["num_image_tokens"][0]), int(counts["num_image_patches"][0])
        return _Item(tokens, 1, patches) if is_gridded(processor) else _Item(tokens, patches, tokens)

    def _tile_patches(self) -> int:
        return (self.processor.image_processor.max_image_size["longest_edge"] // self._patch) ** 2

    def _clip(self, seconds: float) -> _Item:
        """A clip's size as in Qwen2-Audio, which halves a whole window's frames and pools those with sound in pairs."""
        extractor = self.processor.feature_extractor
        frames = min(ceil(round(seconds * extractor.sampling_rate) / extractor.hop_length), extractor.nb_max_frames)
        return _Item((frames + 1) // 4, 1, extractor.nb_max_frames // 2)


@functools.lru_cache(maxsize=256)
def _tiled_tokens(processor: Any, per_tile: int, rows: int, columns: int) -> int:
    return _length(processor, processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0))


def _length(processor: Any, text: str) -> int:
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
