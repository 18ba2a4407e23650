"""The memory that a converted model will take as it runs, and so what `--fit` leaves for it."""

import importlib.util
import math

from mlx_lm.models.cache import KVCache

from ...engine.runner import chunk_size
from ...errors import InputError
from ...models.settings import context_limit
from ..calibrate.sampling import caches_of
from ..components.finding import stored_extras
from ..job import Job
from .sizes import sizes_of

_CONTEXT = 4096
# Of a process with its libraries and a tokenizer, before any weight is read.
_PROCESS_BYTES, _BYTES_PER_TOKEN = 130e6, 1000
_TORCH_BYTES = 240e6  # transformers imports PyTorch wherever it is installed
_SCRATCH_BYTES = 25e6  # of the matmuls, and what the allocator holds back
_RECURRENT_COPIES = 4  # of a layer's inputs and outputs, that a chunked recurrence holds
_SPARE = 0.05  # of the memory that a model is fitted to, for the error of this forecast
_HEAD_BYTES = 4.5 / 8  # of a weight of the heads for multi-token prediction


def process_bytes(job: Job) -> int:
    torch = _TORCH_BYTES if importlib.util.find_spec("torch") else 0
    return int(_PROCESS_BYTES + torch + _BYTES_PER_TOKEN * job.source.layout.vocabulary)


def context_of(job: Job) -> int:
    asked, limit = job.target.use.context, context_limit(job.original.checkpoint.config)
    if asked is None:
        return min(_CONTEXT, limit or _CONTEXT)
    if not 1 <= asked <= (limit or asked):
        raise InputError(f"--context must be from 1 to the model's limit of {limit}, not {asked}.")
    return asked


def _caches(job: Job, context: int) -> list[float]:
    """The bytes of each layer's."""
    layers, bits = caches_of(job.original, context), job.target.use.kv_bits
    return [
        x.nbytes * (bits + 1) / (8 * x.keys.itemsize) if bits and type(x) is KVCache else x.nbytes
        for x in layers
    ]


def beside_weights(job: Job) -> int:
    """The peak of reading a prompt that fills the context, less the language model's weights."""
    sizes, context, source = sizes_of(job), context_of(job), job.source
    chunk = min(context, chunk_size(bool(job.target.use.kv_bits), bool(sizes.recurrent)))
    layer = max((sizes.values(sizes.paths(s)) for s in source.layout.decoder_layers), default=0)
    caches, stored = _caches(job, context), stored_extras(source.checkpoint)
    heads = _HEAD_BYTES * sum(stored[name].size for name in source.components.mtp)
    growing = max(caches, default=0)  # a cache is copied as it grows
    prefill = chunk * layer * sizes.computed * (_RECURRENT_COPIES if sizes.recurrent else 1)
    return int(process_bytes(job) + _SCRATCH_BYTES + heads + sum(caches) + growing + prefill)


def room_for_weights(job: Job) -> int:
    assert job.target.use.memory is not None
    return int(job.target.use.memory * (1 - _SPARE)) - beside_weights(job)


def least_memory(job: Job, weights: int) -> int:
    return math.ceil((weights + 2 + beside_weights(job)) / (1 - _SPARE))
