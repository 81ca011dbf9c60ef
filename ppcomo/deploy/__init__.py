"""From trained weights to a checked export, and from an export to answers."""
