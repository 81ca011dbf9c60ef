"""Built-in data: the handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""

import numpy as np

from ppcomo.data.source import SOURCES, Dataset, Request, Source


@SOURCES.register
class Digits(Source):
    """1,797 grey images of 8 x 8 pixels. Every fifth is held out for the test."""

    def read(self, request: Request) -> Dataset:
        from sklearn.datasets import load_digits

        digits = load_digits()
        grey = (digits.images * (255 / 16)).round().astype(np.uint8)
        dataset = Dataset(grey[..., None].repeat(3, axis=3), digits.target, list("0123456789"))
        held_out = np.arange(len(dataset)) % 5 == 0
        return dataset.take(np.flatnonzero(held_out != request.train))
