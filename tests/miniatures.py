"""The paper's data sets in miniature, in their published layouts and with their known oddities.

Each picture has its class's colour, so a test can tell whether it got the right label.
"""

import io
import json
import tarfile

import numpy as np
from PIL import Image
from scipy.io import savemat

SHADES = (40, 120, 200)


def picture(label, kind="JPEG", mode="RGB"):
    file = io.BytesIO()
    Image.new("RGB", (20, 14), (SHADES[label],) * 3).convert(mode).save(file, kind)
    return file.getvalue()


def tar(files, mode="w"):
    """`files` maps a name to its bytes, or to the fields of a special member."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member, special = tarfile.TarInfo(name), isinstance(content, dict)
            for field, value in (content if special else {"size": len(content)}).items():
                setattr(member, field, value)
            archive.addfile(member, None if special else io.BytesIO(content))
    return file.getvalue()


def _splits(classes, suffix=".jpg"):
    """Three training images and two test images a class, each with its label."""
    return [
        {f"{name}/{n}{suffix}": label for label, name in enumerate(classes) for n in numbers}
        for numbers in ([1, 2, 4], [3, 5])
    ]


def food101():
    classes = ["apple_pie", "cheese_plate", "cheesecake"]
    files = {}
    for name, split in zip(["train", "test"], _splits(classes, ""), strict=True):
        files |= {f"food-101/images/{stem}.jpg": picture(label) for stem, label in split.items()}
        listed = {it: [stem for stem in split if stem.startswith(it)] for it in classes[::-1]}
        files[f"food-101/meta/{name}.json"] = json.dumps(listed).encode()
    return classes, {"food-101.tar.gz": tar(files, "w:gz")}


def stanford_dogs():
    classes = ["n02085620-Chihuahua", "n02110806-basenji", "n02105855-Shetland_sheepdog"]
    images, lists = {}, {}
    for name, split in zip(["train", "test"], _splits(classes), strict=True):
        images |= {f"Images/{file}": picture(label) for file, label in split.items()}
        cells = np.array([[file] for file in split], object)
        labels = np.array([[label + 1] for label in split.values()], np.uint8)
        savemat(file := io.BytesIO(), {"file_list": cells, "labels": labels})
        lists[f"{name}_list.mat"] = file.getvalue()
    images[f"Images/{classes[2]}/1.jpg"] = picture(2, "PNG", "RGBA")
    return classes, {"images.tar": tar(images), "lists.tar": tar(lists)}


def caltech256():
    classes = ["001.ak47", "056.dog", "198.spider"]
    files = {"198.spider/RENAME2": b"#!/usr/bin/perl", "056.dog/greg/vision309.jpg": picture(0)}
    for label, name in enumerate([*classes, "257.clutter"]):
        content = picture(label % 3)
        files |= {f"{name}/{name[:3]}_{n:04}.jpg": content for n in range(1, 81 + label)}
    files = {f"256_ObjectCategories/{name}": content for name, content in files.items()}
    return classes, {"256_ObjectCategories.tar": tar(files)}


def mit_indoors():
    classes = ["airport_inside", "bakery", "winecellar"]
    train, test = _splits(classes)
    train["bakery/a shop 19.jpg"] = train.pop("bakery/1.jpg")
    kinds = ["GIF", "PNG", "BMP", "JPEG"]
    listed = enumerate((train | test | {"bakery/unlisted.jpg": 0}).items())
    images = {f"Images/{file}": picture(label, kinds[n % 4]) for n, (file, label) in listed}
    return classes, {
        "indoorCVPR_09.tar": tar(images),
        "TrainImages.txt": "\n".join(reversed(train)).encode(),
        "TestImages.txt": "\n".join(test).encode(),
    }


def cub200():
    classes = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross"]
    train, test = _splits(classes)
    rows = list(enumerate(sorted((train | test).items()), start=1))
    files = {f"images/{file}": picture(label) for _, (file, label) in rows}
    files[f"images/{classes[1]}/1.jpg"] = picture(1, mode="L")
    columns = {
        "images.txt": [f"{n} {file}" for n, (file, _) in rows],
        "image_class_labels.txt": [f"{n} {label + 1}" for n, (_, label) in rows],
        "train_test_split.txt": [f"{n} {int(file in train)}" for n, (file, _) in rows[::-1]],
    }
    files |= {name: "\n".join([*lines, ""]).encode() for name, lines in columns.items()}
    files = {f"CUB_200_2011/{name}": content for name, content in files.items()}
    return classes, {"CUB_200_2011.tgz": tar(files | {"attributes.txt": b"1 has_bill"}, "w:gz")}


MINIATURES = {
    "food101": food101,
    "stanford_dogs": stanford_dogs,
    "caltech60": caltech256,
    "caltech30": caltech256,
    "mit_indoors": mit_indoors,
    "cub200": cub200,
}
"""By the name of the config: the classes in order, and the published files."""


def write_miniature(config, folder):
    classes, files = MINIATURES[config]()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return classes
