import tracemalloc

import numpy as np
import pytest
from concept_sets import CATEGORIES, LABELS, PRIMARY, Sample, literal_iou, random_samples, write_set

from ppcomo.dissect.broden import Broden
from ppcomo.dissect.scoring import Scores, score_maps
from ppcomo.dissect.thresholds import Thresholds

DISTRIBUTIONS = {
    "normal": lambda random, shape: random.normal(0, 1, shape),
    "after ReLU": lambda random, shape: random.normal(-1, 1, shape).clip(0),
    "nearly dead": lambda random, shape: random.normal(-3, 1, shape).clip(0),
    "saturated": lambda random, shape: random.normal(0, 1, shape).clip(max=1.2345),
    "negative": lambda random, shape: random.normal(-50, 1, shape),
    "heavy tail": lambda random, shape: random.lognormal(0, 5, shape),
    "few levels": lambda random, shape: random.poisson(1, shape) / 3,
    "rising": lambda random, shape: np.sort(random.exponential(1e-6, shape), axis=0),
}


def scores_of(maps, samples, folder):
    broden = Broden.read(write_set(folder, samples))
    return score_maps(broden, maps.shape[1], maps[0, 0].size, maps, maps)


def thresholds_of(maps, **options):
    thresholds = Thresholds(maps.shape[1], maps[:, 0].size, **options)
    for image in maps:
        thresholds.add(image)
    return thresholds


@pytest.mark.parametrize(("seed", "size"), [(0, (7, 7)), (1, (3, 5)), (2, (1, 1)), (3, (24, 24))])
def test_ious_are_those_of_the_literal_rules(tmp_path, seed, size):
    random, samples = np.random.default_rng(seed), random_samples(30, seed)
    units = [draw(random, (30, *size)) for draw in DISTRIBUTIONS.values()]
    maps = np.stack(units, axis=1).astype(np.float32)
    scores, expected = scores_of(maps, samples, tmp_path), literal_iou(maps, samples)
    assert (expected > 0).sum() > 20
    np.testing.assert_allclose(scores.iou, expected, rtol=1e-12)
    assert {it.number: it.category for it in scores.broden.concepts} == PRIMARY
    peaks = maps.max(axis=(2, 3)).T
    np.testing.assert_array_equal(scores.top_images, np.argsort(-peaks, kind="stable")[:, :5])


def test_activity_in_images_without_the_category_is_not_held_against_a_unit(tmp_path):
    image, maps = np.zeros((4, 4, 3), "u1"), np.zeros((1000, 1, 1, 1), np.float32)
    cells = [{"scene": [1100]}, {"scene": [1101]}, {"texture": [40000]}] + [{}] * 997
    maps[:3] = 1
    scores = scores_of(maps, [Sample(image, (2, 2), it) for it in cells], tmp_path)
    found = {number: iou for number, iou in zip(LABELS, scores.iou[0], strict=True) if iou}
    assert found == {1100: 0.5, 1101: 0.5, 40000: 1}


def test_detectors_reach_the_bar_and_concepts_count_once(tmp_path):
    broden = Broden.read(write_set(tmp_path, random_samples(1)))
    iou = np.zeros((5, len(LABELS)))
    iou[0, [0, 2]] = 0.2, 0.1  # Red, and so not a dog.
    iou[1, 0], iou[2, 6], iou[3, 8] = 0.3, 0.04, 0.0399
    scores = Scores(broden, np.zeros(5), True, np.zeros((5, 1), int), iou)
    found = {concept.name: [it.number for it in its] for concept, its in scores.detectors.items()}
    assert found == {"red": [1, 0], "wood": [2]}
    nothing = dict.fromkeys(CATEGORIES, 0)
    assert scores.concepts_by_category() == nothing | {"material": 1, "color": 1}
    assert scores.units[-1].concept is None


@pytest.mark.parametrize(("capacity", "tolerance"), [(2**20, 1e-6), (64, 0.004)])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_thresholds_are_the_quantile(name, capacity, tolerance):
    maps = DISTRIBUTIONS[name](np.random.default_rng(0), (200, 4, 20, 20)).astype(np.float32)
    thresholds = thresholds_of(maps, capacity=capacity)
    exact = np.quantile(maps.astype(float), 0.995, axis=(0, 2, 3))
    np.testing.assert_allclose(thresholds.result(), exact, rtol=tolerance)
    if name == "normal":
        assert thresholds.exact == (capacity > 64)
    if name == "saturated":
        assert not (maps > thresholds.result()[:, None, None]).any()


def test_one_value_is_its_own_threshold():
    assert thresholds_of(np.full((1, 2, 1, 1), -3, np.float32)).result().tolist() == [-3, -3]


def test_thresholds_take_no_more_memory_for_ten_times_the_images():
    def peak(images):
        random, thresholds = np.random.default_rng(0), Thresholds(8, images * 56 * 56, 2**14)
        tracemalloc.start()
        for _ in range(images):
            thresholds.add(random.random((8, 56, 56), np.float32))
        thresholds.result()
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(2000) < 1.1 * peak(200)
