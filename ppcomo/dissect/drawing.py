"""Maps drawn over their images as small JPEG files, and the rows of them that the pages show."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import cv2
import numpy as np
from matplotlib import colormaps, colors
from PIL import Image

from ppcomo.dissect.images import Images
from ppcomo.dissect.probe import Probe
from ppcomo.dissect.scoring import Scores, Unit, active_pixels
from ppcomo.dissect.splits import WinCounts, winner_maps

SIDE = 176
STRONGEST_UNITS = 3
WINNER_CHANNELS, WINNER_IMAGES = 2, 5
SPLIT_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#56b4e9", "#d55e00", "#f0e442", "#332288"),
)
_OUTLINE = (255, 221, 0)
_OUTSIDE_BRIGHTNESS = 0.6


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    source: str
    caption: str = ""


@dataclass(frozen=True)
class Row:
    title: str
    pictures: list[Picture]
    note: str = ""
    highlighted: bool = False


class Thumbnail:
    """One of the images, and the pictures that are drawn over it."""

    def __init__(self, images: Images, index: int) -> None:
        image, self.source = Image.fromarray(images.read(index)), images.caption(index)
        width, height = (max(1, round(SIDE * side / max(image.size))) for side in image.size)
        self._size = width, height
        self._pixels = np.asarray(image.resize(self._size, Image.Resampling.BICUBIC))

    def plain(self, caption: str = "") -> Picture:
        return self._picture(self._pixels, caption)

    def outlined(self, heat: np.ndarray, threshold: float, caption: str = "") -> Picture:
        """What is active keeps its brightness, inside a line; the rest is dimmed."""
        active = active_pixels(heat, threshold, self._pixels.shape[:2])
        drawn = np.where(active[..., None], self._pixels, self._pixels * _OUTSIDE_BRIGHTNESS)
        inner = cv2.erode(active.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=2)
        drawn[active > inner] = _OUTLINE
        return self._picture(drawn, caption)

    def covered(self, maps: np.ndarray) -> Picture:
        heat = maps.mean(axis=0)
        return self.outlined(heat, _halfway(heat), f"covers {covered_share(maps):.0%}")

    def heat_map(self, heat: np.ndarray, caption: str) -> Picture:
        """From the map's lowest value, in dark purple, to its highest, in yellow."""
        levels = cv2.resize(colors.Normalize()(heat).data, self._size)
        return self._tinted(colormaps["inferno"](levels), caption)

    def by_winner(self, winner: np.ndarray) -> Picture:
        places = cv2.resize(winner, self._size, interpolation=cv2.INTER_NEAREST_EXACT)
        return self._tinted(colors.to_rgba_array(SPLIT_COLOURS).take(places, axis=0, mode="wrap"))

    def _tinted(self, rgba: np.ndarray, caption: str = "") -> Picture:
        grey = self._pixels.mean(axis=2, keepdims=True)
        return self._picture(0.5 * grey + 0.5 * 255 * rgba[..., :3], caption)

    def _picture(self, pixels: np.ndarray, caption: str) -> Picture:
        file = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=85, subsampling=0)
        return Picture(file.getvalue(), self.source, caption)


def _halfway(heat: np.ndarray) -> float:
    """The level at which a map is cut when there is no concept set to give it a threshold."""
    return float(heat.min() + heat.max()) / 2


def covered_share(maps: np.ndarray) -> float:
    """How much of the image the layer's mean activation covers, when that is cut halfway."""
    heat = maps.mean(axis=0)
    return active_pixels(heat, _halfway(heat), (SIDE, SIDE)).mean().item()


def thumbnails_and_maps(
    probe: Probe, images: Images, indices: Sequence[int]
) -> Iterator[tuple[Thumbnail, np.ndarray]]:
    for index, maps in zip(indices, probe.maps(images, indices), strict=True):
        yield Thumbnail(images, index), maps


def unit_rows(
    probe: Probe, scores: Scores, shown: Sequence[tuple[Unit, Sequence[int]]]
) -> list[Row]:
    """Each unit on its own images. The network sees an image once, however many units show it."""
    units_on = defaultdict(set)
    for unit, indices in shown:
        for index in indices:
            units_on[index].add(unit.number)
    seen = thumbnails_and_maps(probe, scores.broden.images, list(units_on))
    pictures = {
        (unit, index): thumbnail.outlined(maps[unit], scores.thresholds[unit])
        for (index, units), (thumbnail, maps) in zip(units_on.items(), seen, strict=True)
        for unit in units
    }
    rows = []
    for unit, indices in shown:
        detects = unit.concept is not None and unit in scores.detectors.get(unit.concept, ())
        note = f"unit {unit.number}, IoU {unit.iou:.3f}\n{'detector' if detects else 'no detector'}"
        drawn = [pictures[unit.number, index] for index in indices]
        rows.append(Row(str(unit.concept or "no concept"), drawn, note, detects))
    return rows


def image_row(thumbnail: Thumbnail, maps: np.ndarray) -> Row:
    """The whole layer's activation, and the units that peak highest."""
    mean = thumbnail.heat_map(maps.mean(axis=0), "mean of all units")
    pictures = [thumbnail.plain("the image"), mean, thumbnail.covered(maps)]
    for unit in np.argsort(-maps.max(axis=(1, 2)), kind="stable")[:STRONGEST_UNITS]:
        caption = f"unit {unit}, peak {maps[unit].max():.3g}"
        pictures.append(thumbnail.outlined(maps[unit], _halfway(maps[unit]), caption))
    return Row(PurePath(thumbnail.source).name, pictures)


def winner_rows(probe: Probe, images: Images, wins: dict[str, WinCounts]) -> list[Row]:
    """Channel by channel, because a split's number means nothing from one to the next."""
    indices, rows = images.spread(WINNER_IMAGES), []
    thumbnails = [Thumbnail(images, index) for index in indices]
    channels = {name: table.most_contested(WINNER_CHANNELS) for name, table in wins.items()}
    for name, layer_maps in winner_maps(probe, images, indices, channels).items():
        for channel, maps in zip(channels[name], layer_maps, strict=True):
            drawn = list(map(Thumbnail.by_winner, thumbnails, maps))
            shares = " / ".join(f"{share:.0%}" for share in wins[name].channel_shares[channel])
            rows.append(Row(name, drawn, f"channel {channel}: {shares}"))
    return rows
