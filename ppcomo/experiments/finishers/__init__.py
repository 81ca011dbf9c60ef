"""The steps that can finish an experiment. Each module here registers its own."""
