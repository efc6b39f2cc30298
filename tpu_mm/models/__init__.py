"""PyTorch models: only the maths, and what a checkpoint calls it."""
