"""Where the command line keeps the user's config and data."""

import os
from pathlib import Path

from platformdirs import user_config_path, user_data_path


def config_path() -> Path:
    return user_config_path("midstream") / "config.toml"


def data_folder() -> Path:
    return user_data_path("midstream")


def own_folders() -> list[Path]:
    return [Path(os.path.realpath(folder)) for folder in (config_path().parent, data_folder())]


def private_folder(*names: str) -> Path:
    """A folder under the user's data folder, made if need be, that nobody else can enter."""
    root = data_folder()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    for name in names:
        root /= name
        root.mkdir(mode=0o700, exist_ok=True)
    return root
