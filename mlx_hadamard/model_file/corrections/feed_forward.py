"""The settings of an MLP that mlx-lm leaves out: its activation and its width."""
# ruff: noqa: SIM905  (lists of names are shorter as strings)

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_update

from ..layers import extend
from ..stock import Config, language_kind, text_config

# By transformers' names.
ACTIVATION_FUNCTIONS: dict[str, Callable[[mx.array], mx.array]] = {
    **dict.fromkeys(("silu", "swish"), nn.silu),
    **dict.fromkeys(("gelu", "gelu_python"), nn.gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
        nn.gelu_approx,
    ),
    "gelu_10": lambda x: mx.clip(nn.gelu(x), -10, 10),
    "quick_gelu": lambda x: x * mx.sigmoid(1.702 * x),
    "laplace": lambda x: (1 + mx.erf((x - 0.707107) / (0.282095 * 2**0.5))) / 2,
    "sqrtsoftplus": lambda x: mx.sqrt(nn.softplus(x)),
    "linear": lambda x: x,
    **{
        name: getattr(nn, name)
        for name in ("relu relu2 relu6 leaky_relu hardswish mish sigmoid tanh").split()
    },
}
# The key that names a type's activation, and the one that mlx-lm always takes.
FIXED_ACTIVATIONS = {
    **dict.fromkeys(
        ("gemma2", "gemma3", "gemma4", "gemma4_unified"), ("hidden_activation", "gelu_new")
    ),
    **dict.fromkeys(("gpt2", "gptj"), ("activation_function", "gelu_new")),
    **dict.fromkeys(("gpt_neox", "phi"), ("hidden_act", "gelu_new")),
    **dict.fromkeys(("gemma", "starcoder2"), ("hidden_act", "gelu")),
    "gpt_bigcode": ("activation_function", "gelu"),
    **dict.fromkeys(
        (
            "afmoe cohere cohere2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5 "
            "ernie4_5_moe exaone4 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa granite granitemoe "
            "helium hunyuan_v1_dense internlm3 iquestcoder laguna llama mellum minicpm3 "
            "minimax_m2 ministral3 mistral mistral4 mixtral olmo2 olmo3 olmoe phi3 phimoe qwen2 "
            "qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe qwen3_5 "
            "qwen3_5_moe seed_oss smollm3 solar_open stablelm youtu"
        ).split(),
        ("hidden_act", "silu"),
    ),
}
# The linears of each form of MLP, with the output last.
_MLP_FORMS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("fc_in", "fc_out"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)


class _Activated(nn.Module):
    function_name: str  # MLX's compiled functions cannot be copied, so a model holds none

    def function(self, x: mx.array) -> mx.array:
        return ACTIVATION_FUNCTIONS[self.function_name](x)


class _ActivatedMLP(_Activated):
    def __call__(self, x: mx.array) -> mx.array:
        parts = [self[name](x) for name in self.form[:-1]]
        gate, *up = mx.split(parts[0], 2, axis=-1) if "gate_up_proj" in self else parts
        return self[self.form[-1]](self.function(gate) * up[0] if up else self.function(gate))


def _gated_by(name: str, up: mx.array, gate: mx.array) -> mx.array:
    return ACTIVATION_FUNCTIONS[name](gate) * up


class _ActivatedLayerInput(_Activated):
    """Mixin for Gemma 4's decoder layer, which also activates the gate of its own embedding."""

    def __call__(
        self,
        x: mx.array,
        mask: Any = None,
        cache: Any = None,
        per_layer_input: Any = None,
        **kw: Any,
    ) -> Any:
        h, *rest = super().__call__(x, mask, cache, **kw)
        if per_layer_input is not None:  # `h` has the layer's scalar already
            gate = self.function(self.per_layer_input_gate(h / self.layer_scalar))
            added = self.per_layer_projection(gate * per_layer_input)
            h = h + self.post_per_layer_input_norm(added) * self.layer_scalar
        return h, *rest


class _ActivatedDeltaNet(_Activated):
    """Mixin for Qwen3.5's linear attention, which also activates its convolution."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        kept, (before, state) = (
            self.conv_kernel_size - 1,
            (cache[0], cache[1]) if cache else [None] * 2,
        )
        qkv = self.in_proj_qkv(x) if mask is None else self.in_proj_qkv(x) * mask[..., None]
        before = mx.zeros((len(x), kept, self.conv_dim), x.dtype) if before is None else before
        recent = mx.concatenate([before, qkv], axis=1)
        q, k, v = mx.split(self.function(self.conv1d(recent)), [self.key_dim, 2 * self.key_dim], -1)
        q, k = (mx.unflatten(y, -1, (-1, self.head_k_dim)) for y in (q, k))
        q, k = (y * mx.rsqrt(y.square().sum(axis=-1, keepdims=True) + 1e-6) for y in (q, k))
        v, z = (mx.unflatten(y, -1, (-1, self.head_v_dim)) for y in (v, self.in_proj_z(x)))
        gates = self.in_proj_a(x), self.in_proj_b(x), self.A_log, self.dt_bias
        y, state = gated_delta_update(
            q * self.head_k_dim**-0.5, k, v, *gates, state, mask, use_kernel=not self.training
        )
        if cache is not None:
            count = x.shape[1]
            ends = mx.array([count]) if cache.lengths is None else mx.clip(cache.lengths, 0, count)
            last = (ends[:, None] + mx.arange(kept))[..., None]
            cache[0], cache[1] = mx.take_along_axis(recent, last, axis=1), state
            cache.advance(count)
        return self.out_proj(self.norm(y, z).flatten(-2))


def activation_key(kind: str) -> str | None:
    """None for a type whose activation is left to mlx-lm."""
    return FIXED_ACTIVATIONS[kind][0] if kind in FIXED_ACTIVATIONS else None


def _other_activation(config: Config) -> tuple[str, str] | None:
    """The name of the config's activation, if mlx-lm's is another, and the key to report."""
    key, fixed = FIXED_ACTIVATIONS[language_kind(config)]
    name = text_config(config).get(key) or fixed
    functions = {ACTIVATION_FUNCTIONS.get(name), ACTIVATION_FUNCTIONS[fixed]}
    if None in functions or len(functions) == 1:
        return None
    # GELU and its tanh form differ by less than 0.0005.
    return name, "rounding" if functions == {nn.gelu, nn.gelu_approx} else key


def _activate(model: nn.Module, config: Config, child: str, mixin: type) -> set[str]:
    """Give `mixin` to each module that has this child."""
    other, modules = _other_activation(config), [x for x in model.modules() if child in x]
    if other is None or not modules:
        return set()
    for module in modules:
        extend(module, mixin)
        vars(module)["function_name"] = other[0]
    return {other[1]}


def correct_layer_input_activation(model: nn.Module, config: Config) -> set[str]:
    return _activate(model, config, "per_layer_input_gate", _ActivatedLayerInput)


def correct_delta_net_activation(model: nn.Module, config: Config) -> set[str]:
    return _activate(model, config, "in_proj_qkv", _ActivatedDeltaNet)


def correct_activation(model: nn.Module, config: Config) -> set[str]:
    if (other := _other_activation(config)) is None:
        return set()
    for module in (module for layer in model.layers for module in layer.modules()):
        if "activation" in module and "gate_proj" in module:  # experts
            module.activation = functools.partial(_gated_by, other[0])
        elif form := next((form for form in _MLP_FORMS if set(form) == module.keys()), None):
            extend(module, _ActivatedMLP)
            vars(module).update(form=form, function_name=other[0])
    return {other[1]}


def correct_width(model: nn.Module, config: Config) -> set[str]:
    key = "intermediate_size" if language_kind(config) == "gpt_neox" else "n_inner"
    inner, keys = config.get(key), set()
    for mlp in (layer.mlp for layer in model.layers):
        first, *_, second = next(form for form in _MLP_FORMS if form[0] in mlp)
        rows, width = mlp[first].weight.shape
        if inner and rows != inner:
            mlp[first], mlp[second] = nn.Linear(width, inner), nn.Linear(inner, width)
            keys.add(key)
    return keys


def correct_clamped_experts(model: nn.Module, config: Config) -> set[str]:
    usual = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    stated = {key: config.get(key, value) for key, value in usual.items()}
    if stated != usual:
        for experts in (layer.mlp.experts for layer in model.layers):
            experts.activation = type(experts.activation)(*stated.values())
    return {key for key in usual if stated[key] != usual[key]}
