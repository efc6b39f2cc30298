"""The host's side of each tower: how a processor's output is cut and packed into static shapes, in NumPy."""
