"""How each speech model is asked for a transcript, and how its answer is read."""
