"""Several hosts as one engine: finding each other, the plans on the wire, and what happens when one fails."""
