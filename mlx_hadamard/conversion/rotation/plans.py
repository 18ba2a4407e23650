"""What each value of `--rotation` does. Other code asks the plan, and never the name."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RotationPlan:
    # Each linear layer transforms its input, which takes the model file. The value heads hold the
    # transform of the attention's output, and an embedding may be centred.
    at_run_time: bool = False
    # The residual stream is rotated and input scales are folded, so matrices exist in float32.
    in_weights: bool = False


ROTATIONS = {
    "online": RotationPlan(at_run_time=True),
    "fused": RotationPlan(in_weights=True),
    "none": RotationPlan(),
}
