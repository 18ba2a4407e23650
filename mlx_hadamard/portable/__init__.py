"""Internal. The code that travels inside a checkpoint.

`conversion/write/model_file.py` joins these modules into the checkpoint's `model_file`. mlx-lm runs
that outside any package, and long after it was written. So they import only one another, by name,
and public names of mlx and mlx-lm. They share one namespace there, and may define no dataclass.
"""
