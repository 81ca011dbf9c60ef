"""Finding the user's data: its splits, classes and labels, from folders, lists or a table."""
