"""The pages' Jinja templates."""
