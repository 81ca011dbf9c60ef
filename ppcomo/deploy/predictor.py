"""Pictures in, answers out: `Classifier` for any network, and `Predictor` for an export."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ppcomo.data.images import Decoding, UnreadableImage, read_image, samples_of, to_rgb
from ppcomo.data.transform import preprocess
from ppcomo.data.transforms.pixels import decoding_for
from ppcomo.deploy.folder import Export, Manifest
from ppcomo.deploy.runtimes import load_runtime
from ppcomo.process import thread_count
from ppcomo.utils.errors import RunError, UserError
from ppcomo.utils.prefetch import prefetch_map

type Picture = str | os.PathLike[str] | Image.Image | np.ndarray
type Answer = dict[str, Any]
type Network = Callable[[np.ndarray], np.ndarray]
type _Source = str | np.ndarray


def _raise(error: UserError) -> None:
    raise error


class Classifier:
    """`network` maps a preprocessed batch to probabilities."""

    def __init__(self, network: Network, manifest: Manifest) -> None:
        self._network, self.manifest = network, manifest
        self.transforms, self.image_shape = manifest.transforms, manifest.image_shape
        self.class_num, self.class_names = manifest.class_num, manifest.class_names
        self.decoding = decoding_for(manifest.transforms, manifest.pixel_levels)

    def run(self, batch: np.ndarray) -> np.ndarray:
        """Preprocessed float32 NCHW in, each image's probability of each class out."""
        batch = np.asarray(batch)
        if batch.shape[1:] != self.image_shape or batch.dtype.kind != "f":
            raise UserError(
                f"run takes preprocessed float32 images of shape {['N', *self.image_shape]}, not "
                f"{batch.dtype} of shape {list(batch.shape)}; for pictures, use predict"
            )
        if not len(batch):
            return np.empty((0, self.class_num), np.float32)
        return self._network(batch.astype(np.float32, copy=False))

    def predict(
        self, images: "Picture | Iterable[Picture]", topk: int = 5, batch_size: int = 64
    ) -> list[Answer]:
        """An answer for each path, Pillow image or uint8 array (channels last, RGB)."""
        return list(chain.from_iterable(self.batches(images, topk, batch_size)))

    def batches(
        self,
        images: "Picture | Iterable[Picture]",
        topk: int = 5,
        batch_size: int = 64,
        on_error: Callable[[UserError], None] = _raise,
    ) -> Generator[list[Answer], None, None]:
        """`predict`, a batch at a time. `on_error` may let it go on past a file that is unfit."""
        if topk < 1 or batch_size < 1:
            raise UserError(f"topk and batch_size should be at least 1, not {topk}, {batch_size}")
        pictures: Any = [images] if _is_one_picture(images) else images
        sources = (_source(picture, self.decoding) for picture in pictures)
        chunks = iter(lambda: list(islice(sources, batch_size)), [])
        first = list(islice(chunks, 2))
        workers = min(8, thread_count() // 2 or 1) if first[1:] else 0
        with closing(prefetch_map(self._prepare, chain(first, chunks), workers)) as prepared:
            for names, batch, errors in prepared:
                for error in errors:
                    on_error(error)
                yield list(self._answers(names, self.run(batch), topk))

    def _prepare(
        self, sources: list[_Source]
    ) -> tuple[list[str | None], np.ndarray, list[UserError]]:
        batch = np.empty((len(sources), *self.image_shape), np.float32)
        names: list[str | None] = []
        errors: list[UserError] = []
        for source in sources:
            name = source if isinstance(source, str) else None
            try:
                batch[len(names)] = self._input(source)
                names.append(name)
            except UnreadableImage as error:
                errors.append(error)
            except UserError as error:
                errors.append(UserError(f"{name or 'an image'}: {error}"))
        return names, batch[: len(names)], errors

    def _input(self, source: _Source) -> np.ndarray:
        pixels = read_image(source, self.decoding) if isinstance(source, str) else source
        [image] = preprocess(self.transforms, pixels[None])
        if image.shape != self.image_shape:
            found, wanted = (f"{w} x {h}" for _, h, w in (image.shape, self.image_shape))
            raise UserError(
                f"the transforms leave it at {found} pixels, but the network takes {wanted}; "
                "Infer.transforms needs ResizeImage and CropImage"
            )
        return image

    def _answers(self, names: list[str | None], scores: np.ndarray, topk: int) -> Iterator[Answer]:
        if not np.isfinite(scores).all():
            raise RunError("the network's outputs hold NaN or infinity")
        best = np.argsort(-scores, axis=1, kind="stable")[:, :topk]
        rounded = np.take_along_axis(scores, best, axis=1).astype(float).round(5)
        for name, ids, shares in zip(names, best.tolist(), rounded.tolist(), strict=True):
            labels = [self.class_names[i] for i in ids] if self.class_names else []
            yield {"file_name": name, "class_ids": ids, "scores": shares, "label_names": labels}


class Predictor(Classifier):
    """An export, loaded into the runtime that suits it. Several threads may call one predictor.

    It computes on the CPU with `threads` threads: by default `OMP_NUM_THREADS`, else one a core.
    """

    def __init__(self, folder: str | os.PathLike[str], *, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise UserError(f"threads should be at least 1, not {threads}")
        export, threads = Export.open(Path(folder).expanduser()), threads or thread_count()
        self._runtime = load_runtime(export.models, export.manifest.precision, threads)
        self.precision = self._runtime.precision
        super().__init__(self._runtime, export.manifest)

    def describe(self) -> str:
        """The runtime, the precision and the threads in use."""
        return self._runtime.describe()


def _is_one_picture(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim in (2, 3)
    return isinstance(images, str | bytes) or not isinstance(images, Iterable)


def _source(picture: object, decoding: Decoding) -> _Source:
    """A path to be decoded later, or RGB pixels."""
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture)
    if isinstance(picture, np.ndarray):
        channels_fit = picture.ndim == 2 or picture.shape[2:] in [(1,), (3,), (4,)]
        is_deep = picture.dtype.kind in "uif" and picture.dtype != np.uint8
        if decoding.levels and picture.size and picture.shape[2:] in [(), (3,)] and is_deep:
            return to_rgb(picture, decoding.levels)
        if picture.dtype != np.uint8 or not channels_fit or not picture.size:
            raise UserError(
                "an image array should be uint8, height x width x 3 (RGB), not "
                f"{picture.dtype} of shape {list(picture.shape)}; for preprocessed batches, use run"
            )
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    if not isinstance(picture, Image.Image):
        raise UserError(
            f"expected a path, a Pillow image or an array, not {type(picture).__name__}"
        )
    if 0 in picture.size:
        raise UnreadableImage("cannot read an image that has no pixels")
    return to_rgb(samples_of(picture, decoding), decoding.levels)
