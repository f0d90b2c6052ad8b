"""Decodes images and audio, and reads their sizes from their headers."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from scipy.io import wavfile

from optimus_lightning.data import limits
from optimus_lightning.data.faults import naming
from optimus_lightning.data.locations import Embedded, open_media
from optimus_lightning.errors import OptimusError

_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_WAV_SIZES = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)  # libsndfile logs this, and reads on.
_WAV_STREAMED = 0x7FFF0000  # Programs that write to a pipe claim a size above this.
_RATES = f"from {limits.AUDIO_RATES[0]:,} to {limits.AUDIO_RATES[-1]:,}"
_TOO_MANY_PIXELS = f"It has more than the limit of {limits.PIXELS:,} pixels. Scale it down."


def load_image(path: Any) -> Image.Image:
    """Decode an image, upright and in RGB. What is transparent becomes white, and an animation gives its first frame.

    ``path`` is a path, or any entry of a sample's ``images``.
    """
    with _image(path) as image:
        orientation, rgb = _orientation(image), _rgb(image)
        rgb.info = {}  # or a processor would apply the EXIF orientation again, and Pillow trip over damaged metadata
        rgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb


def image_size(path: Any) -> tuple[int, int]:
    """The width and height that ``load_image`` gives, without decoding."""
    with _image(path) as image:
        return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def load_audio(path: Any, rate: int = 16_000) -> np.ndarray:
    """One channel of float32, at ``rate`` samples a second. ``path`` is a path, or any entry of ``audios``."""
    from scipy.signal import resample_poly

    if not isinstance(rate, int) or rate not in limits.AUDIO_RATES:
        raise OptimusError(f"rate must be a whole number {_RATES}, not {rate!r}.")
    with _sound(path) as sound:
        values, own_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
        _check_audio(-(-len(values) * rate // own_rate), 1, rate)
        if not np.isfinite(values).all():
            raise ValueError("It holds NaN or infinite values")
        mono = values.mean(axis=1)
        return mono if own_rate == rate else resample_poly(mono, rate, own_rate).astype(np.float32)


def audio_seconds(path: Any) -> float:
    """The length of what ``load_audio`` gives, without decoding."""
    with _sound(path) as sound:
        return sound.frames / sound.samplerate


def as_wav(values: Any, rate: Any) -> bytes:
    """Decoded audio as a file, without loss. It has one channel, or channels along the shorter axis."""
    with naming("Decoded audio needs an array of numbers and a sampling_rate"):
        if (values := np.atleast_2d(np.asarray(values))).dtype == np.int64:  # Whole numbers, of a width that is lost.
            values = values.astype(np.int16 if np.array_equal(values, values.astype(np.int16)) else np.int32)
        values = values if values.dtype in (np.uint8, np.int16, np.int32) else values.astype(np.float32)
        wavfile.write(file := io.BytesIO(), int(rate), values.T if len(values) <= values.shape[1] else values)
    return file.getvalue()


def reading(kind: str, source: Any) -> contextlib.AbstractContextManager[None]:
    name = "in the row" if isinstance(source, Image.Image | Embedded) else f"{source!s:.4096}"
    return naming(f"The {kind} {name} cannot be read")


@contextlib.contextmanager
def _image(source: Any) -> Iterator[Image.Image]:
    with reading("image", source), contextlib.ExitStack() as stack:
        image = source
        if not isinstance(source, Image.Image):
            try:
                image = Image.open(stack.enter_context(open_media(source)), formats=_formats())
            except UnidentifiedImageError:
                raise ValueError("It is not in an image format that Pillow knows") from None
            except Image.DecompressionBombError:
                raise ValueError(_TOO_MANY_PIXELS) from None
        check_pixels(*image.size)
        yield image


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= limits.PIXELS:
        raise ValueError(_TOO_MANY_PIXELS if width * height else "It has no pixels")


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name != "EPS"]  # which is a program, and would be run by Ghostscript


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))  # PNG's own method would decode.
    except Exception:  # Damaged metadata leave the picture usable.
        return 1


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        top, clear = values.max(), values == image.info.get("transparency")
        sixteen_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        white = 65535 if sixteen_bits else next((each for each in (1, 255, 65535) if top <= each), top)
        image = Image.fromarray(np.where(clear, 255, (values / white).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _sound(source: Any) -> Iterator[Any]:
    import soundfile

    with reading("audio", source), open_media(source) as file, soundfile.SoundFile(file) as sound:
        _check_audio(sound.frames, sound.channels, sound.samplerate)
        if (sizes := _WAV_SIZES.search(sound.extra_info)) and int(sizes[2]) + 1 < int(sizes[1]) < _WAV_STREAMED:
            raise ValueError(f"It is cut short, at {sizes[2]} of {sizes[1]} bytes")
        yield sound


def _check_audio(frames: int, channels: int, rate: int) -> None:
    if not frames * channels:
        raise ValueError("It has no samples")
    if frames * channels > limits.AUDIO_VALUES:
        raise ValueError(f"It has more than the limit of {limits.AUDIO_VALUES:,} samples, or is cut short")
    if rate not in limits.AUDIO_RATES:
        raise ValueError(f"Its sampling rate is {rate}, and must be {_RATES}")
