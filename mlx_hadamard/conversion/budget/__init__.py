"""`--bpw`: measures what each layer's rounding costs, and then chooses its bits."""
