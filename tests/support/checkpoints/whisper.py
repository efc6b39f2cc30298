"""Tiny Whispers, with a window of 30 s and the published order of tokens.

They take no chat, so they are in `TRANSCRIBERS` and in none of the suites that `BUILDERS` feeds.
"""

from functools import partial

import transformers as hf
from tokenizers import pre_tokenizers

from tests.support.checkpoints.parts import MERGES, edit_tensors, save

LANGUAGES = ("<|en|>", "<|de|>", "<|fr|>")
TASKS = ("translate", "transcribe")
HEADER_TOKENS = ["<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
HEADER_TOKENS += ["<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
TIMESTAMPS = [f"<|{index / 50:.2f}|>" for index in range(1501)]
TEXT_GAIN = 2.5  # on the embeddings, so that the likeliest word is about as likely as all the timestamps together


def whisper_tokenizer():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES), "<|endoftext|>"]
    tokenizer = hf.WhisperTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=MERGES)
    tokenizer.add_special_tokens({"extra_special_tokens": HEADER_TOKENS})
    tokenizer.add_tokens(TIMESTAMPS)
    tokenizer.set_prefix_tokens()
    return tokenizer


def whisper(folder, *, is_multilingual, num_mel_bins):
    """Like turbo, it has fewer layers in the decoder. Four devices divide neither part's heads."""
    tokenizer = whisper_tokenizer()
    ids = tokenizer.get_vocab()
    end_id = ids["<|endoftext|>"]
    token_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end_id)
    token_ids["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=num_mel_bins,
        d_model=48,
        encoder_layers=3,
        encoder_attention_heads=2,
        encoder_ffn_dim=50,
        decoder_layers=2,
        decoder_attention_heads=3,
        decoder_ffn_dim=70,
        begin_suppress_tokens=None,
        **token_ids,
    )
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(num_mel_bins), tokenizer)
    save(folder, hf.WhisperForConditionalGeneration, config, processor)

    def raise_text(tensors):
        tensors["model.decoder.embed_tokens.weight"][: end_id + 1] *= TEXT_GAIN
        tensors["model.decoder.embed_positions.weight"] *= 10  # or an answer repeats one token

    edit_tensors(folder, raise_text)
    multilingual_settings = {
        "lang_to_id": {token: ids[token] for token in LANGUAGES},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in TASKS},
    }
    # Far more tokens than the published ones suppress, so that a short answer meets them.
    suppressed_header_ids = [ids[token] for token in HEADER_TOKENS[:-1] if token not in LANGUAGES]
    hf.GenerationConfig(
        suppress_tokens=[*range(0, end_id, 4), *suppressed_header_ids],
        begin_suppress_tokens=[*range(1, end_id, 2), end_id],
        is_multilingual=is_multilingual,
        no_timestamps_token_id=ids["<|notimestamps|>"],
        prev_sot_token_id=ids["<|startofprev|>"],
        max_initial_timestamp_index=50,
        max_length=config.max_target_positions,
        **token_ids,
        **multilingual_settings if is_multilingual else {},
    ).save_pretrained(folder)


TRANSCRIBERS = {
    "Whisper": partial(whisper, is_multilingual=True, num_mel_bins=128),
    "WhisperEnglish": partial(whisper, is_multilingual=False, num_mel_bins=80),
}
