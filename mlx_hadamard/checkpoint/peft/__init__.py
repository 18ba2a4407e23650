"""Internal. Merges a PEFT adapter into the tensors of its base model, as they are read.

The result is the model that PEFT runs. `python -m scripts.checks.adapters` compares the two.
"""
