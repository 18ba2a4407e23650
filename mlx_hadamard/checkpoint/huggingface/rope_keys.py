"""transformers 5 saves RoPE only under `rope_parameters`, which most of mlx-lm ignores."""

from ...models.settings import Config


def older_rope_keys(settings: Config) -> Config:
    """The same settings under the keys that came before."""
    rope, older = settings.get("rope_parameters"), {}
    if not isinstance(rope, dict):
        return {}
    if "full_attention" in rope or "sliding_attention" in rope:
        if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
            older["rope_local_base_freq"] = local
        rope = rope.get("full_attention") or {}
    neox = settings.get("model_type") == "gpt_neox"
    if "rope_theta" in rope:
        older["rotary_emb_base" if neox else "rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        older["rotary_pct" if neox else "partial_rotary_factor"] = rope["partial_rotary_factor"]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":  # transformers reads `rope_scaling` first, so it must be whole
        older["rope_scaling"] = rope | {"type": kind, "rope_type": kind}
    return older


def without_repeated_scaling(settings: Config) -> Config:
    """An empty `rope_scaling`, or one from `older_rope_keys`, would hide `rope_parameters`."""
    if settings.get("rope_scaling") in (None, older_rope_keys(settings).get("rope_scaling")):
        return {key: value for key, value in settings.items() if key != "rope_scaling"}
    return settings


def completed_rope(rope: Config, context: int | None) -> Config:
    """mlx-lm needs YaRN's factor, which transformers can derive, and prefers `type`."""
    if any(isinstance(value, dict) for value in rope.values()):
        return {key: value and completed_rope(value, context) for key, value in rope.items()}
    rope = {key: value for key, value in rope.items() if value is not None}
    if rope.get("rope_type") == "yarn" and context and "original_max_position_embeddings" in rope:
        rope.setdefault("factor", context / rope["original_max_position_embeddings"])
    return rope | ({"type": rope["rope_type"]} if {"type", "rope_type"} <= rope.keys() else {})
