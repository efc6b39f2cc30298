"""A scripted Qwen3-ASR or Voxtral, whose transcript is "heard" and then the plain text of its prompt.

Run as a script, it is the engine's process. Left to choose, Qwen3-ASR says that the language is German.
"""

import numpy as np

from tests.support import scripted
from tpu_mm.runner.input_batch import KEEP, ON_DEVICE
from tpu_mm.sampling_params import MAX_LOGPROBS

TAG = "<asr_text>"


class Reciter(scripted.Script):
    def __init__(self, engine_config):
        super().__init__(engine_config)
        self.tokenizer = engine_config.checkpoint.tokenizer
        self.names_language = TAG in self.tokenizer.get_vocab()
        self.tokens = {}  # so far, by slot

    def decode(self, packing, pages, encoder_cache, last_token, last_hidden, packed, page_tables):
        batch = packing.unpack(packed)
        page_size = self.shapes.page_size
        pages[batch.slot_mapping[0]] = np.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
        for slot in np.flatnonzero(batch.logits_indices != KEEP):
            request = np.searchsorted(batch.query_start_loc, batch.logits_indices[slot], side="right") - 1
            context = np.arange(batch.seq_lens[0, request])
            tokens = pages[page_tables[0][request, context // page_size] * page_size + context % page_size]
            self.tokens[slot] = tokens.astype(int).tolist()
        return last_hidden, pages

    def sample(self, packing, slots, hidden, packed, bitmask):
        metadata = packing.unpack(packed)
        table = np.zeros((len(packed), 3 + 2 * MAX_LOGPROBS), np.int32)  # every logprob is 0
        for row in np.flatnonzero(metadata.slot < self.shapes.max_num_seqs):
            slot = metadata.slot[row]
            num_written = metadata.num_output_tokens[row]
            answer = self.answer(self.tokens[slot][: len(self.tokens[slot]) - num_written])
            token = answer[num_written] if num_written < len(answer) else self.tokenizer.eos_token_id
            slots.last_token[slot] = token
            table[row, :3] = token, 0, 1
        return table.view(scripted.Result), slots

    def answer(self, prompt):
        text = self.tokenizer.decode(prompt, skip_special_tokens=True)
        header = f"language German{TAG}" if self.names_language and TAG not in text else ""
        words = ["heard", *text.replace(TAG, "").split()]
        return self.tokenizer.encode(header + " ".join(words), add_special_tokens=False)


if __name__ == "__main__":
    scripted.Script = Reciter
    scripted.run_scripted_engine()
