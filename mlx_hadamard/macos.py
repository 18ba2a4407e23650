"""Asks macOS not to end GPU work that keeps the display waiting, as llama.cpp does.

The driver reads the variable when the first Metal device is made. Importing mlx-lm may do that,
so the package imports this module before any other.
"""

import os
import sys

if sys.platform == "darwin":
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
