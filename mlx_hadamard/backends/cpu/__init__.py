"""The CPU's lowering: a program that C interprets."""
