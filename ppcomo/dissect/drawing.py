"""Maps drawn over their images, as small JPEG files."""

import io

import cv2
import numpy as np
from matplotlib import colormaps, colors
from PIL import Image

from ppcomo.dissect.scoring import active_pixels

SIDE = 176
SPLIT_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#56b4e9", "#d55e00", "#f0e442", "#332288"),
)
_OUTLINE = (255, 221, 0)
_OUTSIDE_BRIGHTNESS = 0.6


def thumbnail(image: np.ndarray) -> np.ndarray:
    height, width = (max(1, round(SIDE * side / max(image.shape[:2]))) for side in image.shape[:2])
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


def halfway(heat: np.ndarray) -> float:
    """The level at which a map is cut when there is no concept set to give it a threshold."""
    return float(heat.min() + heat.max()) / 2


def outlined(picture: np.ndarray, heat: np.ndarray, threshold: float) -> bytes:
    """What is active keeps its brightness, inside a line; the rest is dimmed."""
    active = active_pixels(heat, threshold, picture.shape[:2])
    drawn = np.where(active[..., None], picture, picture * _OUTSIDE_BRIGHTNESS).astype(np.uint8)
    inner = cv2.erode(active.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=2)
    drawn[active > inner] = _OUTLINE
    return to_jpeg(drawn)


def glowing(picture: np.ndarray, heat: np.ndarray) -> bytes:
    """From the map's lowest value, in dark purple, to its highest, in yellow."""
    levels = cv2.resize(colors.Normalize()(heat).data, picture.shape[1::-1])
    return _tinted(picture, colormaps["inferno"](levels)[..., :3])


def by_winner(picture: np.ndarray, winner: np.ndarray) -> bytes:
    places = cv2.resize(winner, picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    palette = colors.to_rgba_array(SPLIT_COLOURS)[:, :3]
    return _tinted(picture, palette.take(places, axis=0, mode="wrap"))


def _tinted(picture: np.ndarray, tint: np.ndarray) -> bytes:
    grey = picture.mean(axis=2, keepdims=True)
    return to_jpeg((0.5 * grey + 0.5 * 255 * tint).astype(np.uint8))


def to_jpeg(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=85, subsampling=0)
    return file.getvalue()
