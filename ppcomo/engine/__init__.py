"""The loop, schedules, metrics and logging. Nothing here imports a framework."""
