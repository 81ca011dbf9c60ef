"""The readers of data sets. Each module here registers its own."""
