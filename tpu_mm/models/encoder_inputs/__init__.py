"""The host's side of each tower: how a processor's output meets static shapes. All in NumPy."""
