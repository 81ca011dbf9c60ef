"""The training loop, evaluation and the run folder. Nothing here imports a framework."""
