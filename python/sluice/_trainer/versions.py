"""The releases that the trainers are tested with. They override methods that are not public."""

from importlib import metadata

from sluice._engine import InputError

# With any patch level. pyproject.toml's extra and docs/trainers.md repeat them.
TESTED = {"transformers": "5.17", "accelerate": "1.16", "trl": "1.20"}


def require_tested(*packages: str) -> None:
    for package in packages:
        tested = TESTED[package]
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = "none"
        if not found.startswith(f"{tested}."):
            raise InputError(
                f"Sluice's trainers need {package} {tested}, but {found} is installed. "
                f"Run: pip install '{package}=={tested}.*'"
            )
