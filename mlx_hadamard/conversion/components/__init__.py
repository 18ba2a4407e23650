"""What a source holds beside its language model: towers, projectors and MTP heads.

They are not calibrated or quantized, only renamed and, under `--rotation fused`, rotated.
"""
