"""A piece of media -> an item, through the model's own processor."""
