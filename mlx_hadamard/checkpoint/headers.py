"""The header of a safetensors file."""

import json
from pathlib import Path
from typing import Any


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors header, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def header_bytes_at_most(name: str) -> int:
    """What one tensor adds to a header: its name, its dtype, up to five axes and two offsets."""
    return len(json.dumps(name)) + 90
