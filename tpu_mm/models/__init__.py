"""The models in PyTorch: only the maths, and the names that checkpoints give the weights."""
