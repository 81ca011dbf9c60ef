"""Image files: finding them, and decoding each to the RGB picture that a viewer shows."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ppcomo.errors import UserError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    # Pillow can't read these, but a photo must be reported, not passed over as litter.
    *(".heic", ".heif"),
)
_LITTER_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


class UnreadableImage(UserError):
    pass


def visible_entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without what file managers and notebooks leave in it."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER_FOLDERS]
    return sorted(kept, key=lambda entry: entry.name)


def find_images(folder: Path | str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The image files at any depth under `folder`, in a fixed order."""
    if (real := os.path.realpath(folder)) in _above:  # A link to a folder that contains it.
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from find_images(entry.path, _above | {real})
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


@cache
def _formats() -> tuple[str, ...]:
    """Only ordinary images: Pillow would hand an EPS file, whatever its suffix, to Ghostscript."""
    known = Image.registered_extensions()
    return tuple(dict.fromkeys(known[suffix] for suffix in SUFFIXES if suffix in known))


def read_image(path: Path | str) -> np.ndarray:
    """Height x width x 3, uint8. Pillow refuses more than 178,956,970 pixels before decoding."""
    try:
        with Image.open(path, formats=_formats()) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"cannot read {path}: not an image in a known format") from None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"cannot read {path}: {reason}") from None


def to_rgb(image: Image.Image) -> np.ndarray:
    """Deep grey is scaled to 8 bits, and what is transparent is shown on white."""
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image, np.float32)
        full_scale = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        image = Image.fromarray((levels * (255 / full_scale)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
