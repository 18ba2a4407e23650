"""The header of a safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE_BYTES = 48  # of a header, besides its tensors
_COMPARED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    dtype: str  # as safetensors names it
    shape: list[int]
    file: Path
    start: int
    size: int


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors header, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def stored_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """Where each tensor lies, in files that are known to be sound."""
    tensors = {}
    for path in files:
        header, data = read_header(path)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            tensors[name] = StoredTensor(
                entry["dtype"], entry["shape"], path, data + begin, end - begin
            )
    return tensors


def same_tensor(a: StoredTensor, b: StoredTensor) -> bool:
    """Compares their bytes in pieces, because MLX would read both whole."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    with a.file.open("rb") as first, b.file.open("rb") as second:
        first.seek(a.start)
        second.seek(b.start)
        sizes = (min(_COMPARED_AT_ONCE, a.size - at) for at in range(0, a.size, _COMPARED_AT_ONCE))
        return all(first.read(size) == second.read(size) for size in sizes)


def header_bytes_at_most(name: str) -> int:
    """What one tensor adds to a header: its name, its dtype, up to five axes and two offsets."""
    return len(json.dumps(name)) + 90


def size_of_file(tensors: Mapping[str, int]) -> int:
    """About the size of a file whose tensors have these names and bytes."""
    data = sum(tensors.values())
    return FILE_BYTES + data + sum(len(name) + 53 + 2 * len(str(data // 2)) for name in tensors)
