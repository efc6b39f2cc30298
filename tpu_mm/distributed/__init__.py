"""Several hosts as one engine: how they find each other, what they send, and what happens when one fails."""
