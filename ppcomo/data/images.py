"""Image files: finding them, decoding each to RGB, and bringing deep ones to 8 bits."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageOps
from pydantic import AfterValidator, Field

from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import is_installed

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
_CAMERA_RAW = (".arw", ".cr2", ".dng", ".nef", ".pef")
"""They pass for TIFF, but Pillow would read only their thumbnails."""
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_BITS_PER_SAMPLE = 258
KNOTS = 65
SAMPLES_AN_IMAGE = 20_000


def _rising(levels: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(levels)):
        raise ValueError("should rise from the value that is black to the one that is white")
    return levels


Levels = Annotated[tuple[float, ...], Field(min_length=2), AfterValidator(_rising)]
"""The stored values that become evenly spaced greys, from black to white."""


class UnreadableImage(UserError):
    pass


@dataclass(frozen=True)
class Decoding:
    """How a file becomes pixels. By default, as a viewer shows it."""

    levels: Levels | None = None
    """The scale of images with more than 8 bits."""
    draft: int | None = None
    """A JPEG is decoded at down to an eighth of its size, while both sides keep this length."""


AS_VIEWED = Decoding()


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without what file managers and notebooks leave in it."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def find_images(
    folder: Path | str,
    on_other: Callable[[str], object] = lambda path: None,
    _above: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """The image files at any depth under `folder`, in a fixed order. `on_other` gets the rest."""
    if (real := os.path.realpath(folder)) in _above:  # A link to a folder that contains it.
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from find_images(entry.path, on_other, _above | {real})
        elif has_image_suffix(entry.name) or _holds_an_image(entry):
            yield entry.path
        else:
            on_other(entry.path)


def _holds_an_image(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file() or entry.name.lower().endswith(_CAMERA_RAW):
        return False
    try:
        with _failing_as_unreadable(entry.path), Image.open(entry.path, formats=_formats()):
            return True
    except UnreadableImage:
        return False


@cache
def _formats() -> tuple[str, ...]:
    """Only ordinary images: Pillow would hand an EPS file, whatever its suffix, to Ghostscript."""
    if is_installed("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    known = Image.registered_extensions()
    return tuple(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


@contextmanager
def _failing_as_unreadable(name: object) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"cannot read {name}: not an image in a known format") from None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"cannot read {name}: {reason}") from None


def read_image(path: Path | str, decoding: Decoding = AS_VIEWED) -> np.ndarray:
    """Height x width x 3, uint8. Pillow refuses more than 178,956,970 pixels before decoding."""
    pixels = read_samples(path, decoding.draft, deep_colour=bool(decoding.levels))
    return to_rgb(pixels, decoding.levels)


def read_samples(
    path: Path | str, draft: int | None = None, deep_colour: bool = True
) -> np.ndarray:
    """The upright picture: RGB if it has 8 bits, else the grey or RGB numbers that are stored."""
    with _failing_as_unreadable(path):
        try:
            image = Image.open(path, formats=_formats())
        except Image.UnidentifiedImageError:
            with Path(path).open("rb") as file:
                if file.read(4) not in (b"II*\0", b"MM\0*"):
                    raise
            return _read_with_opencv(path)  # Pillow has no mode for colour or doubles in floats.
        with image:
            if deep_colour and _has_deep_colour(image):
                return _read_with_opencv(path)
            if draft and image.format in ("JPEG", "MPO"):
                image.draft(None, (draft, draft))
            ImageOps.exif_transpose(image, in_place=True)
            return _samples(image)


def samples_of(image: Image.Image, decoding: Decoding) -> np.ndarray:
    """The same for a Pillow image. One that is still on disk is read as its file would be."""
    name = getattr(image, "filename", "")
    on_disk = name and not image.tell() and Path(name).is_file()
    # Loading leaves only the upper byte of deep colour.
    if on_disk and (
        getattr(image, "tile", None)
        or (decoding.levels and image.mode.startswith("RGB") and is_deep(name))
    ):
        return read_samples(name, decoding.draft, deep_colour=bool(decoding.levels))
    with _failing_as_unreadable(name or "an image"):
        return _samples(ImageOps.exif_transpose(image))


def is_deep(path: str) -> bool:
    """Whether a file may have more than 8 bits a sample, told from its header."""
    try:
        with _failing_as_unreadable(path), Image.open(path, formats=_formats()) as image:
            return image.mode.startswith(("I", "F")) or _has_deep_colour(image)
    except UnreadableImage:
        return True


def _has_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the upper byte of these."""
    if not image.mode.startswith("RGB"):
        return False
    match image.format:
        case "PNG":
            return ";16" in image.tile[0][3]  # type: ignore[attr-defined]
        case "TIFF":
            return max(image.tag_v2[_BITS_PER_SAMPLE]) > 8  # type: ignore[attr-defined]
        case "PPM":
            return image.tile[0][0] == "ppm" and image.tile[0][3][1] > 255  # type: ignore[attr-defined]
    return False


def _read_with_opencv(path: Path | str) -> np.ndarray:
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if pixels is None:
        raise ValueError("it is damaged, or of a kind that can't be decoded")
    return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., 2::-1])


def _samples(image: Image.Image) -> np.ndarray:
    """What is transparent is shown on white."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def to_rgb(samples: np.ndarray, levels: Levels | None = None) -> np.ndarray:
    pixels = samples if samples.dtype == np.uint8 else to_bytes(samples, levels)
    return pixels if pixels.ndim == 3 else np.asarray(Image.fromarray(pixels).convert("RGB"))


def to_bytes(samples: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Without `levels`, as a viewer would. NaN is black."""
    if levels and samples.dtype == np.uint16:
        return _table(levels)[samples]
    if levels:
        greys = np.interp(samples, levels, np.linspace(0, 255, len(levels)))
    else:
        white = 65535 if samples.dtype.kind != "f" else 1 if np.nanmax(samples) <= 1 else 255
        greys = samples.astype(np.float32) * (255 / white)
    return np.nan_to_num(greys).round().clip(0, 255).astype(np.uint8)


@lru_cache(4)
def _table(levels: Levels) -> np.ndarray:
    return to_bytes(np.arange(2**16), levels)


def fit_levels(images: Iterable[np.ndarray]) -> Levels | None:
    """A scale that keeps these images' contrast, and the order of their brightness."""
    random = np.random.default_rng(0)
    samples, ends = [], []
    for image in images:
        if len(values := image[np.isfinite(image)]):
            samples.append(random.choice(values, SAMPLES_AN_IMAGE).astype(np.float64))
            ends += [float(values.min()), float(values.max())]
    if not samples or (low := min(ends)) == (high := max(ends)):
        return None
    contrast = np.median([np.ptp(np.quantile(it, [0.01, 0.99])) for it in samples])
    for white in (1.0, 255.0, 65535.0):
        if low >= 0 and high <= white <= 4 * contrast:  # Ordinary pictures, which fill their type.
            return 0.0, white
    # Half of the greys go where the values are dense, so that a hot pixel can't flatten the
    # rest; half are spread evenly, so that rare values stay apart.
    values, counts = np.unique(np.concatenate([*samples, ends]), return_counts=True)
    below = np.cumsum(counts) - counts / 2
    shares = (below - below[0]) / np.ptp(below) + (values - low) / (high - low)
    return tuple(np.unique(np.interp(np.linspace(0, 2, KNOTS), shares, values)).tolist())
