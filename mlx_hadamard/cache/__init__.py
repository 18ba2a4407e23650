"""What a layer keeps of earlier tokens: dense, sliding, packed or recurrent.

The objects are mlx-lm's, or have their interface, so that its loops and prompt caches take them.
Only this folder looks inside one. A kernel `reserve`s a slot and then `commit`s it, and
`rewinding.py` takes any kind back to an earlier token.
"""
