"""What a conversion will take, worked out before it starts."""
