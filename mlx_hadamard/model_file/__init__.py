"""Internal. The code that can travel inside a checkpoint.

`conversion/write/model_file.py` copies into a checkpoint's `model_file` the definitions that its
model needs. mlx-lm runs that outside any package, and long after it was written. So these modules
import only one another, by name, and public names of mlx and mlx-lm. They share one namespace
there, and may define no dataclass. What only some users of a model need, such as LoRA, is
imported where it is used, so that the model loads without it.
"""
