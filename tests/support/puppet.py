"""A scripted model that says what its prompt tells it to, as far as a grammar lets it.

Run as a script, it is the engine's process. Off its lines, or with none, it is `scripted.py`'s model.
"""

import re
from functools import lru_cache

import numpy as np

from tests.support import scripted
from tpu_mm.runner.input_batch import KEEP, ON_DEVICE


def say(text):
    """For any message. The last such cue in a prompt counts."""
    return f"say({text.encode().hex()})"


class Puppet(scripted.Script):
    def __init__(self, engine_config):
        super().__init__(engine_config)
        self.tokenizer = engine_config.checkpoint.tokenizer
        self.cached_ids = np.zeros(self.shapes.num_kv_tokens + 1, int)  # laid out as the KV pages are
        self.tokens = {}  # so far, by slot
        self.lines_of = lru_cache(self.find_lines)

    def decode(self, packing, pages, encoder_cache, last_token, last_hidden, packed, page_tables):
        batch = packing.unpack(packed)
        page_size = self.shapes.page_size
        token_ids = np.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
        self.cached_ids[batch.slot_mapping[0]] = token_ids
        for slot in np.flatnonzero(batch.logits_indices != KEEP):
            request = np.searchsorted(batch.query_start_loc, batch.logits_indices[slot], side="right") - 1
            context = np.arange(batch.seq_lens[0, request])
            places = page_tables[0][request, context // page_size] * page_size + context % page_size
            self.tokens[slot] = self.cached_ids[places].tolist()
        return super().decode(packing, pages, encoder_cache, last_token, last_hidden, packed, page_tables)

    def sample(self, packing, slots, hidden, packed, bitmask):
        metadata = packing.unpack(packed)
        bitmask = np.array(bitmask).view(np.uint32)
        for row in np.flatnonzero(metadata.slot < self.shapes.max_num_seqs):
            tokens = self.tokens[metadata.slot[row]]
            num_prompt_tokens = len(tokens) - metadata.num_output_tokens[row]
            token = self.next_token(tuple(tokens[:num_prompt_tokens]), tokens[num_prompt_tokens:])
            if token is not None and bitmask[row, token // 32] >> token % 32 & 1:
                bitmask[row] = 0
                bitmask[row, token // 32] = 1 << token % 32
        return super().sample(packing, slots, hidden, packed, bitmask)

    def find_lines(self, prompt):
        cues = re.findall(r"say\(([0-9a-f]*)\)", self.tokenizer.decode(prompt))
        return self.tokenizer.encode(bytes.fromhex(cues[-1]).decode(), add_special_tokens=False) if cues else None

    def next_token(self, prompt, answer):
        lines = self.lines_of(prompt)
        if lines is None or lines[: len(answer)] != answer:
            return None
        return lines[len(answer)] if len(answer) < len(lines) else self.tokenizer.eos_token_id


if __name__ == "__main__":
    scripted.Script = Puppet
    scripted.run_scripted_engine()
