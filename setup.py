"""The settings are in pyproject.toml. This ships `configs/` inside the package."""

from setuptools import find_namespace_packages, find_packages, setup

config_folders = find_namespace_packages(include=["configs", "configs.*"])
setup(
    packages=find_packages(include=["ppcomo*"]) + [f"ppcomo.{name}" for name in config_folders],
    package_dir={"ppcomo": "ppcomo", "ppcomo.configs": "configs"},
    package_data={"": ["*.yaml", "*.html", "*.css"]},
)
