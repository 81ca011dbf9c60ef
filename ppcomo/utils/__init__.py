"""What every layer uses. Nothing here knows of networks or data sets."""
