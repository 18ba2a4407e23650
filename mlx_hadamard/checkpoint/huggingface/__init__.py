"""Internal. Turns a folder that transformers reads into the config and tensors that mlx-lm expects.

`settings.py` and `ties.py` restate the config, and `tensors.py` the weights. What mlx-lm's modules
then still compute differently is put right in `model_file/corrections/`, and `unsupported.py`
refuses whatever is left.
"""
