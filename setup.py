"""Installs every package of the checkout under the namespace `promlake`, which pyproject.toml cannot say."""

from setuptools import find_packages, setup

packages = find_packages(exclude=["benchmarks", "benchmarks.*"])
setup(
    packages=[f"promlake.{package}" for package in packages],
    package_dir={f"promlake.{package}": package for package in packages if "." not in package},
)
