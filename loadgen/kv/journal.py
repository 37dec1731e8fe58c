"""A run's folder: what it was started with, and one file for each finished piece of work."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from gateway.errors import BadInput
from loadgen.kv.gate import differences, read_json
from loadgen.kv.manifest import VERSION


def write_json(path: Path, content: object) -> None:
    """Whole or not at all, so that a run may be killed at any moment, or share its folder with another."""
    unfinished = path.with_suffix(f".{os.getpid()}.partial")
    unfinished.write_text(json.dumps(msgspec.to_builtins(content), indent=1, allow_nan=False) + "\n")
    unfinished.replace(path)


class Journal:
    def __init__(self, folder: Path, plan: dict[str, Any]) -> None:
        self.folder = folder / "journal"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"{folder}: cannot hold a run: {error.strerror}") from error
        wanted = msgspec.to_builtins({"version": VERSION, **plan})
        if changed := differences(self.once("plan", lambda: wanted), wanted):
            raise BadInput(
                f"{folder}: holds a run with other settings ({'; '.join(changed)}); use a new folder"
            )

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def read(self, name: str) -> Any:
        return read_json(self.folder / f"{name}.json")

    def once(self, name: str, work: Callable[[], object]) -> Any:
        if not self.has(name):
            write_json(self.folder / f"{name}.json", work())
        return self.read(name)
