"""Internal. The conversion pipeline. Start reading at `pipeline.py`."""
