"""The paper's data sets, and the top-1 accuracies that it reports on them, in per cent.

From Zhao et al., "COMO: Efficient Deep Neural Networks Expansion With COnvolutional MaxOut",
IEEE Transactions on Multimedia, 2021, Tables III to VI.
"""

from typing import NamedTuple

from ppcomo.config import Config
from ppcomo.experiments.variants import dataset
from ppcomo.models.complexity import Cost, network_cost


class PaperDataset(NamedTuple):
    title: str
    config: str
    """The shipped config that has the paper's recipe for it."""
    classes: int
    training_images: int


DATASETS = {
    "Cifar100": PaperDataset("CIFAR-100", "base/cifar100", 100, 50_000),
    "Food101": PaperDataset("Food-101", "datasets/food101", 101, 75_750),
    "StanfordDogs": PaperDataset("Stanford Dogs", "datasets/stanford_dogs", 120, 12_000),
    "Caltech60": PaperDataset("Caltech-60", "datasets/caltech60", 256, 15_360),
    "Caltech30": PaperDataset("Caltech-30", "datasets/caltech30", 256, 7_680),
    "MitIndoors": PaperDataset("MIT Indoors", "datasets/mit_indoors", 67, 5_360),
    "Cub200": PaperDataset("CUB-200-2011", "datasets/cub200", 200, 5_994),
}

_CIFAR_VARIANTS = ("plain", "COMO", "COMO, no batch norm", "plain, mixup", "COMO, mixup")
_CIFAR: dict[str, tuple[float | None, ...]] = {
    "VGG11": (69.92, 71.01, 69.49, 71.70, 72.81),
    "VGG13": (73.86, 74.66, 73.73, 74.80, 75.76),
    "VGG16": (73.04, 73.31, 72.39, 73.40, 74.02),
    "VGG19": (70.51, 70.94, 69.93, 69.83, 70.90),
    "ResNet18": (75.61, 78.40, None, 78.88, 79.40),
    "ResNet34": (76.76, 79.50, None, 79.96, 80.66),
    "ResNet50": (77.39, 80.72, None, 79.67, 81.79),
    "ResNet101": (77.78, 80.51, None, None, 81.97),
    "ResNet152": (77.69,),
    "ResNeXt50": (77.77,),
    "ResNeXt101": (77.78, None, None, 80.00),
    "ResNeXt152": (77.60,),
    "SE_ResNet34": (77.93,),
    "SE_ResNet50": (78.58,),
    "SE_ResNet101": (79.02,),
    "SE_ResNet152": (79.34,),
    "InceptionV3": (77.19,),
    "InceptionV4": (75.86,),
    "Xception": (74.97,),
}

# Plain and then COMO, on each of the other data sets in the order above.
_OTHERS = {
    "VGG11": (80.17, 80.77, 52.98, 55.63, 57.26, 57.35, 40.16, 40.18, 48.69, 50.56, 46.77, 47.72),
    "VGG13": (81.90, 82.92, 54.84, 56.69, 57.28, 57.99, 39.95, 41.25, 50.79, 51.16, 44.30, 46.39),
    "VGG16": (82.04, 82.90, 51.92, 52.19, 55.49, 56.08, 37.09, 38.37, 46.15, 47.67, 40.93, 41.42),
    "VGG19": (81.84, 82.19, 47.62, 46.79, 52.97, 53.19, 32.30, 37.77, 42.56, 43.75, 38.05, 36.93),
    "ResNet18": (82.81, 84.03, 59.42, 60.72, 62.11, 64.05, 42.65, 42.87, 57.29, 60.28, 51.42, 51.76),  # noqa: E501
    "ResNet34": (84.09, 85.08, 58.73, 62.83, 63.21, 64.36, 44.87, 45.46, 57.44, 60.28, 49.03, 51.83),  # noqa: E501
    "ResNet50": (85.42, 86.39, 61.05, 62.20, 63.47, 64.31, 42.48, 43.76, 59.61, 59.76, 46.27, 48.43),  # noqa: E501
    "ResNet101": (85.67, 86.49, 62.60, 63.07, 64.64, 67.07, 44.50, 44.66, 58.94, 61.63, 46.46, 47.36),  # noqa: E501
}  # fmt: skip
_OTHER_COLUMNS = [(data, variant) for data in list(DATASETS)[1:] for variant in ("plain", "COMO")]

TOP1: dict[tuple[str, str, str], float] = {
    **{
        ("Cifar100", network, variant): top1
        for network, row in _CIFAR.items()
        for variant, top1 in zip(_CIFAR_VARIANTS, row, strict=False)
        if top1 is not None
    },
    **{
        (data, network, variant): top1
        for network, row in _OTHERS.items()
        for (data, variant), top1 in zip(_OTHER_COLUMNS, row, strict=True)
    },
}
"""By data set, network and variant."""


def title_of(name: str) -> str:
    return DATASETS[name].title if name in DATASETS else name


def cost_of(config: Config) -> Cost | None:
    published = DATASETS.get(dataset(config))
    classes = config.Arch.class_num or (published.classes if published else None)
    options = {**(config.Arch.model_extra or {}), "class_num": classes}
    return network_cost(config.Arch.name, config.Global.image_shape[1:], options)
