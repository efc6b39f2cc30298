"""Each module's `BY_MODEL_TYPE` has, for some of transformers' text models, what makes their `DecoderConfig`."""
