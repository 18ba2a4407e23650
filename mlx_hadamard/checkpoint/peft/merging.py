"""Gives each of an adapter's tensors its effect on the base's, or refuses the adapter.

A tied head stays the embedding's very array until one of the two changes alone. PEFT's forward pass
then runs them as two matrices, and so they are untied.
"""

import re
from collections import defaultdict

import mlx.core as mx

from ...errors import InputError, first_line, some
from ...model_file.model import CONFIG_KEY
from ...models.settings import Config, text_config
from ..files import ADAPTER_WEIGHTS, read_tensors
from ..huggingface.ties import FLAG, head_and_embedding, with_setting
from .algebra import merged_dtype, plus_product, with_magnitudes
from .finding import Adapter
from .names import StoredNames
from .settings import MERGE_IT_YOURSELF

Weights = dict[str, mx.array]

# Each further parameter of one module that is adapted wraps that module once more.
_LOW_RANK = re.compile(
    r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\.lora_"
    r"(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_OF_THE_BASE = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.)")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which PEFT wraps them
_GPT2_CONV1D = (".c_attn", ".c_proj", ".c_fc")


def _check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise InputError(f"its {name} has shape {found}, where {wanted} would fit the base")


class _Merge:
    """The base's tensors, as the adapter's are applied one by one."""

    def __init__(self, adapter: Adapter, config: Config, weights: Weights) -> None:
        self.settings, self.kind = adapter.settings, config["model_type"]
        self.weights, self.tied = dict(weights), bool(config.get(FLAG))
        head, embedding = head_and_embedding(weights)
        self.embedding = embedding or "model.embed_tokens.weight"
        outer = "language_model." if self.embedding.startswith("language_model.") else ""
        self.head = head or f"{outer}lm_head.weight"
        if self.tied and (stored := embedding or head):
            self.weights[self.head] = self.weights[self.embedding] = weights[stored]
        self.names = StoredNames(self.weights)

    @property
    def still_tied(self) -> bool:
        return self.tied and self.weights.get(self.head) is self.weights.get(self.embedding)

    def _dense(self, name: str) -> tuple[str, mx.array]:
        stored = self.names[name]
        if not mx.issubdtype(self.weights[stored].dtype, mx.floating):
            raise InputError(f"it changes {name}, which the base has packed")
        return stored, self.weights[stored]

    def replace(self, name: str, tensor: mx.array, *, shared: bool) -> None:
        """If `shared`, it is the base's own tensor that is set, and a tie holds."""
        stored, old = self._dense(name)
        by_token = stored.rpartition(".")[0] + ".weight" in (self.head, self.embedding)
        rows = tensor.shape[:1] if by_token else old.shape[:1]  # a vocabulary can be resized
        _check_shape(name, tensor.shape, (*rows, *old.shape[1:]))
        both = shared and self.still_tied and stored in (self.head, self.embedding)
        names = (self.head, self.embedding) if both else (stored,)
        self.weights |= dict.fromkeys(names, tensor.astype(merged_dtype(old)))

    def replace_all(self, tensors: Weights) -> None:
        originals: Weights = {}
        copies: Weights = {}  # PEFT trains a copy of each of `modules_to_save`
        for key, tensor in tensors.items():
            name = _OF_THE_BASE.sub("", key).replace(".modules_to_save.", ".")
            modules = (name[: dot.start()] for dot in re.finditer(r"\.", name))
            copied = not _OF_THE_BASE.search(key) and any(map(self.settings.saves_whole, modules))
            (copies if copied else originals)[name] = tensor
        for name, tensor in originals.items():
            self.replace(name, tensor, shared=True)
        for name, tensor in copies.items():
            self.replace(name, tensor, shared=False)
        retied = self.tied and self.settings.ensure_weight_tying
        if retied and self.embedding in map(self.names.__getitem__, copies):
            self.weights[self.head] = self.weights[self.embedding]

    def set_tokens(self, rows_by_module: Weights) -> None:
        changed = {self.names[f"{module}.weight"] for module in rows_by_module}
        shared = self.tied and changed == {self.embedding}
        if shared and not self.still_tied:
            raise InputError("it has trainable_token_indices and a copy of a tied head")
        for module, rows in rows_by_module.items():
            tokens = self.settings.trained_tokens(module)
            table = self._dense(f"{module}.weight")[1]
            _check_shape(module + _TOKENS, rows.shape, (len(tokens), table.shape[-1]))
            if not tokens or max(tokens) >= len(table):
                raise InputError("its trainable_token_indices do not fit the vocabulary")
            table = mx.array(table.astype(merged_dtype(table)))  # a copy, since a head may share it
            table[mx.array(tokens)] = rows.astype(table.dtype)
            self.replace(f"{module}.weight", table, shared=shared)

    def _factors(
        self, name: str, parts: Weights, outputs: int, inputs: int, experts: int = 1
    ) -> tuple[mx.array, mx.array]:
        """Takes B, scaled, and A out of `parts`: (outputs, experts * rank) and (that, inputs)."""
        keys = (
            ("embedding_A", "embedding_B") if "embedding_A" in parts else ("A.weight", "B.weight")
        )
        if missing := [f"lora_{key}" for key in keys if key not in parts]:
            raise InputError(f"it lacks {some(missing)} for {name}")
        (a, b), rank = map(parts.pop, keys), experts * self.settings.rank(name)
        _check_shape(f"lora_A of {name}", a.shape, (rank, inputs))
        _check_shape(f"lora_B of {name}", b.shape, (outputs, rank))
        return self.settings.scale(name) * b.astype(mx.float32), a

    def adapt_matrix(self, module: str, parts: Weights) -> None:
        stored, weight = self._dense(f"{module}.weight")
        if weight.ndim != 2:
            raise InputError(f"it adapts {module}, which is not a matrix")
        name = f"{module}.weight" if self.settings.targets(f"{module}.weight") else module
        # These are stored as (inputs, outputs). PEFT goes by their class, not by fan_in_fan_out.
        transposed = "embedding_A" in parts or (
            self.kind == "gpt2" and module.endswith(_GPT2_CONV1D)
        )
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        b, a = self._factors(name, parts, outputs, inputs)
        left, right = (a.T, b.T) if transposed else (b, a)
        if self.settings.use_dora:
            if (magnitudes := parts.pop("magnitude_vector", None)) is None:
                raise InputError(f"it has use_dora, but no lora_magnitude_vector for {module}")
            _check_shape(f"lora_magnitude_vector of {module}", magnitudes.shape, (outputs,))
            self.weights[stored] = with_magnitudes(
                weight, left, right, magnitudes, int(not transposed)
            )
            return
        self.weights[stored] = plus_product(weight, left, right)
        if (extra := parts.pop("B.bias", None)) is not None:
            stored, bias = self._dense(f"{module}.bias")
            _check_shape(f"lora_B.bias of {module}", extra.shape, bias.shape)
            total = bias + self.settings.scale(name) * extra.astype(mx.float32)
            self.weights[stored] = total.astype(bias.dtype)

    def _expert_matrices(self, stack: str) -> list[list[str]]:
        """For each expert that is stored by itself, the matrices whose rows the stack joins."""
        experts, _, part = stack.rpartition(".")
        parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
        found: list[list[str]] = []
        while f"{experts}.{len(found)}.{parts[0]}.weight" in self.names:
            found.append([f"{experts}.{len(found)}.{each}.weight" for each in parts])
        return found

    def _expert_factors(
        self, stack: str, parts: Weights, experts: int, outputs: int, inputs: int
    ) -> tuple[mx.array, mx.array]:
        """(experts, outputs, rank) and (experts, rank, inputs). B has the experts innermost."""
        b, a = self._factors(stack, parts, outputs, inputs, experts)
        return b.reshape(outputs, -1, experts).transpose(2, 0, 1), a.reshape(experts, -1, inputs)

    def adapt_stack(self, stack: str, parts: Weights) -> None:
        if singles := self._expert_matrices(stack):
            rows, inputs = self._dense(singles[0][0])[1].shape
            b, a = self._expert_factors(stack, parts, len(singles), rows * len(singles[0]), inputs)
            for expert, names in enumerate(singles):
                for name, left in zip(names, mx.split(b[expert], len(names)), strict=True):
                    stored, weight = self._dense(name)
                    self.weights[stored] = plus_product(weight, left, a[expert])
            return
        stored, weight = self._dense(stack)
        if weight.ndim != 3 or self.kind == "qwen3_vl_moe":  # which is stored either way round
            raise InputError(f"it has target_parameters on {stack} of a {self.kind}")
        if self.kind == "gpt_oss":  # the one type that tells PEFT of (experts, inputs, outputs)
            b, a = self._expert_factors(stack, parts, len(weight), *weight.shape[:0:-1])
            self.weights[stored] = plus_product(weight, a.swapaxes(1, 2), b.swapaxes(1, 2))
        else:
            self.weights[stored] = plus_product(
                weight, *self._expert_factors(stack, parts, *weight.shape)
            )

    def adapt(self, module: str, parts_by_depth: dict[int, Weights]) -> None:
        wrappers = [parts_by_depth[depth] for depth in sorted(parts_by_depth, reverse=True)]
        if f"{module}.weight" in self.names or not module.endswith(".experts"):
            self.adapt_matrix(module, wrappers[-1])
        else:
            stacks = [f"{module}.{part}" for part in _STACKS]
            if f"{module}.0.gate_proj.weight" in self.names:
                stacks.remove(f"{module}.up_proj")  # it is joined to the gate
            stacks = [x for x in stacks if x in self.names or self._expert_matrices(x)]
            if len(targeted := list(filter(self.settings.targets, stacks))) != len(wrappers):
                raise InputError(
                    f"it adapts {module}, which the base has packed or in another form"
                )
            for stack, parts in zip(targeted, wrappers, strict=True):
                self.adapt_stack(stack, parts)
        if unused := [f"{module}.lora_{part}" for parts in wrappers for part in parts]:
            raise InputError(f"its settings have no use for {some(unused)}")


def _apply(merge: _Merge, tensors: Weights) -> None:
    whole, tokens = {}, {}
    low_rank: dict[str, dict[int, Weights]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in sorted(tensors.items()):
        name = key.removeprefix("base_model.model.")
        if not mx.issubdtype(tensor.dtype, mx.floating):
            raise InputError(f"its tensor {name} is {tensor.dtype}")
        if found := _LOW_RANK.fullmatch(name):
            low_rank[found["module"]][len(found["depth"])][found["part"]] = tensor
        elif name.endswith(_TOKENS):
            tokens[name.removesuffix(_TOKENS)] = tensor
        else:
            whole[name] = tensor
    if not tensors:
        raise InputError("it has no tensors")
    merge.replace_all(whole)
    merge.set_tokens(tokens)
    for module, parts in low_rank.items():
        merge.adapt(module, parts)


def merged(adapter: Adapter, config: Config, weights: Weights) -> tuple[Config, Weights]:
    """The base's config and tensors after the merge. No tensor is read until it is used."""
    tensors = read_tensors(adapter.folder / ADAPTER_WEIGHTS)
    try:
        if CONFIG_KEY in config or config.get("quantization") or config.get("model_file"):
            raise InputError("its base is rotated, packed by MLX, or has code of its own")
        merge = _Merge(adapter, config, weights)
        _apply(merge, tensors)
    except InputError as error:
        raise InputError(
            f"The adapter in {adapter.folder} cannot be merged: {first_line(error)}. Check that "
            f"its base is the original that it was trained on. If so: {MERGE_IT_YOURSELF}"
        ) from None
    if merge.tied and not merge.still_tied:
        config = with_setting(config, FLAG, False)
    table = merge.weights.get(merge.embedding)
    if table is not None and len(table) != text_config(config).get("vocab_size", len(table)):
        config = with_setting(config, "vocab_size", len(table))
    return config, merge.weights
