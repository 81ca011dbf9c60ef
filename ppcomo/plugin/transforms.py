"""Faster forms of two of PaddleClas's transforms, which give the same pixels bit for bit.

On a CPU its loader shares the cores with the network. Both transforms leave numpy to walk an image
three values at a time.
"""

from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

import cv2
import numpy as np

_LEVELS = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)


@cache
def speed_up(operators: Any) -> None:
    """`operators` is the module that has them."""
    for kind, faster in ((operators.DecodeImage, _decode), (operators.NormalizeImage, _normalize)):
        kind.__call__ = partialmethod(faster, kind.__call__)


def _decode(op: Any, theirs: Callable[..., Any], data: Any) -> Any:
    image = theirs(op, data)
    if _is_colour(image) and image.strides[2] < 0:
        return cv2.cvtColor(image[:, :, ::-1], cv2.COLOR_BGR2RGB)
    return image


def _normalize(op: Any, theirs: Callable[..., Any], image: Any) -> Any:
    """By a table of their results, into planes, which is how a batch lies in memory."""
    usual = op.order != "chw" and op.channel_num == 3 and op.output_dtype == "float32"
    if not (usual and _is_colour(image)):
        return theirs(op, image)
    if image.strides[1] < 0:
        image = cv2.flip(image[:, ::-1], 1)
    planes, tables = np.empty((3, *image.shape[:2]), np.float32), theirs(op, _LEVELS)[0].T.copy()
    for levels, table, plane in zip(cv2.split(image), tables, planes, strict=True):
        cv2.LUT(levels, table, plane)
    return planes.transpose(1, 2, 0)


def _is_colour(image: Any) -> bool:
    return isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
