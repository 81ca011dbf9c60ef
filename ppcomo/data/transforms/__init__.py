"""The transforms, under PaddleClas's names. Each module here registers its own."""
