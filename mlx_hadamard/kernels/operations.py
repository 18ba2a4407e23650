"""The operations that the rest of the package calls. `reference.py` says what each computes."""

from . import reference
from .dispatch import tuned

transform = tuned(reference.transform)
linear = tuned(reference.linear)
expert_linear = tuned(reference.expert_linear)
look_up = tuned(reference.look_up)
split_heads = tuned(reference.split_heads)
attention = tuned(reference.attention)
packed_attention = tuned(reference.packed_attention)
decode = tuned(reference.decode)
finish_step = tuned(reference.finish_step)
cross_entropy = tuned(reference.cross_entropy)
divergence = tuned(reference.divergence)
sample = tuned(reference.sample)
gram = tuned(reference.gram)
sweep = tuned(reference.sweep)
trellis_sweep = tuned(reference.trellis_sweep)
