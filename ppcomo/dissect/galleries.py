"""The rows of pictures that the pages show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from ppcomo.dissect import drawing
from ppcomo.dissect.feeding import Images
from ppcomo.dissect.probe import Probe
from ppcomo.dissect.scoring import Scores, Unit, active_pixels
from ppcomo.dissect.splits import Wins, winner_maps

STRONGEST_UNITS = 3
WINNER_CHANNELS, WINNER_IMAGES = 2, 5


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    source: str
    caption: str = ""


@dataclass(frozen=True)
class Strip:
    title: str
    pictures: list[Picture]
    note: str = ""
    stands_out: bool = False


def best_units(scores: Scores, count: int) -> list[Unit]:
    """Up to half are each the best of a concept, or a large one would fill the page alone."""
    leaders = {unit.concept: unit for unit in reversed(scores.units) if unit.concept}
    first = [unit for unit in scores.units if unit in leaders.values()][: (count + 1) // 2]
    chosen = set(list(dict.fromkeys([*first, *scores.units]))[:count])
    return [unit for unit in scores.units if unit in chosen]


def unit_strips(
    probe: Probe, scores: Scores, shown: Sequence[tuple[Unit, Sequence[int]]]
) -> list[Strip]:
    """Each unit on its own images. The network sees an image once, however many units show it."""
    units_on = defaultdict(set)
    for unit, indices in shown:
        for index in indices:
            units_on[index].add(unit.number)
    seen = _looked_at(probe, scores.broden.images, list(units_on))
    pictures = {
        (unit, index): Picture(
            drawing.outlined(picture, maps[unit], scores.thresholds[unit]), source
        )
        for (index, units), (picture, maps, source) in zip(units_on.items(), seen, strict=True)
        for unit in units
    }
    return [
        _unit_strip(scores, unit, [pictures[unit.number, index] for index in indices])
        for unit, indices in shown
    ]


def _unit_strip(scores: Scores, unit: Unit, pictures: list[Picture]) -> Strip:
    title = f"{unit.concept.name} ({unit.concept.category})" if unit.concept else "no concept"
    detects = unit.concept is not None and unit in scores.detectors.get(unit.concept, ())
    verdict = "detector" if detects else "no detector"
    return Strip(title, pictures, f"unit {unit.number}, IoU {unit.iou:.3f}\n{verdict}", detects)


def image_strips(probe: Probe, images: Images, indices: Sequence[int]) -> list[Strip]:
    """For each image: the whole layer's activation, and the units that peak highest."""
    strips = []
    for picture, maps, source in _looked_at(probe, images, indices):
        pictures = [
            Picture(drawing.to_jpeg(picture), source, "the image"),
            Picture(drawing.glowing(picture, maps.mean(axis=0)), source, "mean of all units"),
            _layer_picture(picture, maps, source),
        ]
        for unit in np.argsort(-maps.max(axis=(1, 2)), kind="stable")[:STRONGEST_UNITS]:
            jpeg = drawing.outlined(picture, maps[unit], drawing.halfway(maps[unit]))
            pictures.append(Picture(jpeg, source, f"unit {unit}, peak {maps[unit].max():.3g}"))
        strips.append(Strip(PurePath(source).name, pictures))
    return strips


def layer_pictures(probe: Probe, images: Images, indices: Sequence[int]) -> list[Picture]:
    return [_layer_picture(*seen) for seen in _looked_at(probe, images, indices)]


def covered_share(maps: np.ndarray) -> float:
    """How much of the image the layer's mean activation covers, when that is cut halfway."""
    heat = maps.mean(axis=0)
    return active_pixels(heat, drawing.halfway(heat), (drawing.SIDE, drawing.SIDE)).mean().item()


def winner_strips(probe: Probe, images: Images, wins: dict[str, Wins]) -> list[Strip]:
    """Channel by channel, because a split's number means nothing from one to the next."""
    if not wins:
        return []
    indices, strips = images.spread(WINNER_IMAGES), []
    pictures = {index: drawing.thumbnail(images.read(index)) for index in indices}
    channels = {name: table.most_contested(WINNER_CHANNELS) for name, table in wins.items()}
    for name, layer_maps in winner_maps(probe, images, indices, channels).items():
        for channel, maps in zip(channels[name], layer_maps, strict=True):
            drawn = [
                Picture(drawing.by_winner(pictures[index], winner), images.caption(index))
                for index, winner in zip(indices, maps, strict=True)
            ]
            shares = " / ".join(f"{share:.0%}" for share in wins[name].channel_shares[channel])
            strips.append(Strip(name, drawn, f"channel {channel}: {shares}"))
    return strips


def _layer_picture(picture: np.ndarray, maps: np.ndarray, source: str) -> Picture:
    heat = maps.mean(axis=0)
    jpeg = drawing.outlined(picture, heat, drawing.halfway(heat))
    return Picture(jpeg, source, f"covers {covered_share(maps):.0%}")


def _looked_at(
    probe: Probe, images: Images, indices: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Each image's thumbnail, maps and name."""
    for index, maps in zip(indices, probe.maps(images, indices), strict=True):
        yield drawing.thumbnail(images.read(index)), maps, images.caption(index)
