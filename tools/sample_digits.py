"""Write a few held-out digits as PNG files, named for what they show, for `make demo` to classify.

python tools/sample_digits.py FOLDER
"""

import sys
from pathlib import Path

from PIL import Image

from ppcomo.data.datasets.digits import Digits

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    digits = Digits().load(folder, train=False)
    for label, word in enumerate(["zero", "one", "two", "three", "four"]):
        pixels = digits.images[digits.labels.tolist().index(label)]
        Image.fromarray(pixels).save(folder / f"{word}.png")
