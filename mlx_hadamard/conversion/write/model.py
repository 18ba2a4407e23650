"""Writes the model that the journal holds."""

from pathlib import Path

from ...checkpoint.building import Weights
from ...kernels import Scheme
from ...quant.codecs.registry import scheme_from
from ..job import Job
from ..journal import Journal
from ..solve.stages import stage_entry
from .config import write_config
from .shards import write_shards

_PATCH = "patch"
_SIMULATED = (
    "Low-bit activations are simulated in floating point, and give no speed. The exceptions are "
    "decoding 4-bit affine weights on an x86 CPU, and nvfp4 or mxfp8 on a Blackwell GPU."
)


def _entries(job: Job) -> list[str]:
    return [stage_entry(job.source, path) for path in job.source.layout.stages]


def write_model(job: Job, journal: Journal, folder: Path) -> None:
    """The shards, their index and the config, from a journal that holds every stage."""
    schemes: dict[str, Scheme] = {}
    inputs: dict[str, Scheme] = {}
    manifest = []
    for facts in map(journal.read, _entries(job)):
        schemes |= {path: scheme_from(scheme) for path, scheme in facts["schemes"].items()}
        inputs |= {path: scheme_from(scheme) for path, scheme in facts["inputs"].items()}
        manifest += facts["manifest"]
        job.notes.remarks += facts["remarks"]
    job.notes.summarize()
    if inputs:
        job.notes.add(_SIMULATED)
    index = write_shards(folder, list(map(journal.path, _entries(job))), job.source.parameters)
    write_config(folder, job, schemes=schemes, inputs=inputs, manifest=manifest, index=index)


def patch_model(job: Job, journal: Journal, folder: Path, patch: Weights) -> None:
    """Write the shards again, with other values for some tensors."""
    journal.save(_PATCH, True, patch)
    parts = list(map(journal.path, _entries(job)))
    write_shards(folder, parts, job.source.parameters, journal.path(_PATCH))
