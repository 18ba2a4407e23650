"""Keeps what is private to the converting machine out of the files that may be published."""

from ...models.settings import Config

_PATH_KEYS = ("_name_or_path", "name_or_path")


def without_local_paths(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if key not in _PATH_KEYS}
