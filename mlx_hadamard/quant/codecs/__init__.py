"""The weight formats. `protocol.py` says what each provides, and `registry.py` lists them."""
