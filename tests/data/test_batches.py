import threading
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ppcomo import UserError
from ppcomo.data.batches import Batches
from ppcomo.data.rng import BatchRng
from ppcomo.data.settings import Split
from ppcomo.data.source import Dataset
from ppcomo.data.transform import TRANSFORMS, default_transforms
from ppcomo.utils.distributed import ProcessGroup
from ppcomo.utils.prefetch import prefetch_map

PIXELS = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
AUGMENT = default_transforms(8, 8, training=True)


def batches_of(images, size, *, ops=AUGMENT, mix=(), workers=0, training=True, **options):
    split = Split(
        dataset={"name": "Digits", "transform_ops": ops, "batch_transform_ops": mix},
        sampler={"batch_size": size},
        loader={"num_workers": workers},
    )
    dataset = Dataset(images, np.arange(len(images)) % 4)
    return Batches(dataset, split, 4, training=training, **options)


def joined(stream, field="images"):
    return np.concatenate([getattr(batch, field) for batch in stream if len(batch)])


def transformed(name, images, **settings):
    return TRANSFORMS[name](**settings)(images, BatchRng.of(0, 0, np.arange(len(images))))


@given(st.integers(6, 40), st.integers(2, 50), st.integers(1, 3), st.booleans())
def test_each_image_comes_once_in_any_number_of_processes(count, size, processes, training):
    groups = [ProcessGroup(rank, processes) for rank in range(processes)]
    shares = [batches_of(PIXELS[:count], size, training=training, group=group) for group in groups]
    everything = [batch for share in shares for batch in share.epoch()]
    assert sorted(joined(everything, "indices")) == list(range(count))
    assert not training or min(map(len, everything)) >= 2


def test_an_epoch_depends_only_on_the_seed_and_its_number():
    whole = joined(batches_of(PIXELS, 8).epoch(3))
    np.testing.assert_array_equal(joined(batches_of(PIXELS, 5, workers=3).epoch(3)), whole)
    np.testing.assert_array_equal(joined(batches_of(PIXELS, 8).epoch(3, start=2)), whole[16:])
    assert not np.array_equal(joined(batches_of(PIXELS, 8).epoch(4)), whole)
    assert not np.array_equal(joined(batches_of(PIXELS, 8, seed=1).epoch(3)), whole)


def test_files_give_what_arrays_give_cached_or_not():
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"{number}.png")
    files = batches_of([f"{number}.png" for number in range(40)], 8, workers=2)
    for epoch in range(2):
        expected = joined(batches_of(PIXELS, 8).epoch(epoch))
        np.testing.assert_array_equal(joined(files.epoch(epoch)), expected)


def test_images_of_many_sizes_keep_their_labels():
    sizes = [(8, 8), (300, 200), (20, 9), (8, 8), (150, 400), (20, 9)]
    for number, size in enumerate(sizes):
        Image.new("L", size, number).save(f"{number}.png")
    paths = [f"{number}.png" for number in range(6)]
    [batch] = batches_of(paths, 6, ops=[{"ResizeImage": {"size": 5}}]).epoch()
    assert batch.images[:, 0, 0, 0].tolist() == batch.indices.tolist()
    assert batch.labels.tolist() == (batch.indices % 4).tolist()
    with pytest.raises(UserError, match="different sizes"):
        list(batches_of(paths, 6, ops=[]).epoch())


def test_mixup_mixes_labels_as_it_mixes_pixels():
    flat = np.broadcast_to((np.arange(40, dtype=np.uint8) % 4)[:, None, None, None], PIXELS.shape)
    [batch] = batches_of(flat, 40, ops=[], mix=["MixupOperator"]).epoch()
    np.testing.assert_allclose(batch.images[:, 0, 0, 0], batch.targets @ np.arange(4), rtol=1e-5)
    assert batch.targets.max(axis=1).min() < 1


def test_random_crops_and_flips_are_even_and_independent():
    image = np.arange(5 * 5 * 3, dtype=np.uint8).reshape(5, 5, 3)
    draws, images = BatchRng.of(0, 0, np.arange(9000)), np.broadcast_to(image, (9000, 5, 5, 3))
    images = TRANSFORMS["RandFlipImage"]()(
        TRANSFORMS["RandCropImageV2"](size=3)(images, draws), draws
    )
    outcomes, counts = np.unique(images, axis=0, return_counts=True)
    crops = [image[top : top + 3, left : left + 3] for top in range(3) for left in range(3)]
    expected = {it.tobytes() for crop in crops for it in (crop, crop[:, ::-1])}
    assert {outcome.tobytes() for outcome in outcomes} == expected
    assert 420 < counts.min() <= counts.max() < 580


def test_alternate_flips_show_each_image_both_ways_in_two_epochs():
    flip = TRANSFORMS["RandFlipImage"](alternate=True)
    first, second, third = (flip(PIXELS, BatchRng.of(7, it, np.arange(40))) for it in range(3))
    np.testing.assert_array_equal(second, first[:, :, ::-1])
    np.testing.assert_array_equal(third, first)
    assert 10 < (first == PIXELS).all(axis=(1, 2, 3)).sum() < 30


def test_early_epochs_are_shrunk_in_proportion():
    ops = [{"ShrinkEarly": {"sizes": [4, 6], "until": [1, 3]}}]
    batches = batches_of(np.zeros((4, 8, 16, 3), np.uint8), 4, ops=ops)
    sizes = [joined(batches.epoch(epoch)).shape[2:] for epoch in range(4)]
    assert sizes == [(4, 8), (6, 12), (6, 12), (8, 16)]
    with pytest.raises(ValueError, match="an epoch for each"):
        TRANSFORMS["ShrinkEarly"](sizes=[4, 6], until=[3, 1])


def test_normalising_and_padding_equal_plain_numpy():
    found = transformed("NormalizeImage", PIXELS, scale="1.0/255.0", mean=[1, 2, 3], std=[4, 5, 6])
    np.testing.assert_allclose(found, (PIXELS / 255 - [1, 2, 3]) / [4, 5, 6], atol=1e-6)
    padded = np.pad(PIXELS, [(0, 0), (2, 2), (2, 2), (0, 0)])
    np.testing.assert_array_equal(transformed("Pad_paddle_vision", PIXELS, padding=2), padded)


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([(16, 16), (20, 12), (72, 80)]),
    st.booleans(),
    st.sampled_from(["whole_image", "crop_and_flip"]),
)
def test_default_transforms_fit_any_picture(height, width, shape, training, preset):
    pictures = np.zeros((2, height, width, 3), np.uint8)
    pictures.flags.writeable = False
    ops = default_transforms(*shape, training=training, preset=preset)
    [batch] = batches_of(pictures, 2, ops=ops).epoch()
    assert (batch.images.shape, batch.images.dtype) == ((2, 3, *shape), np.float32)


def test_a_workers_failure_arrives_in_order_and_leaves_no_thread():
    before = threading.active_count()
    stream = prefetch_map(lambda n: 6 // (3 - n), range(100), workers=4)
    assert list(islice(stream, 3)) == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert threading.active_count() == before


def test_a_strip_is_not_enlarged_beyond_reason():
    with pytest.raises(UserError, match="too many"):
        transformed("ResizeImage", np.zeros((1, 1, 10**6, 3), np.uint8), resize_short=16)
