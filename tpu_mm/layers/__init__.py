"""The parts that towers and decoders are made of."""
