"""A scripted Whisper that really hears a language of beeps, in which each pitch is a word of one letter.

So a word that is lost, doubled or cut in two at a join changes the text. Run as a script, it is the engine's process.
Some letters make it behave as the real model does at its worst.
"""

import itertools
import string
import time
from typing import NamedTuple

import numpy as np

from tests.support import scripted
from tests.support.media_files import audio_file
from tpu_mm.runner.input_batch import KEEP, ON_DEVICE
from tpu_mm.sampling_params import MAX_LOGPROBS
from tpu_mm.scheduling.output import NON_FINITE

RATE = 16000
FRAMES_PER_SECOND = 100
WORD_SECONDS = 0.3
WORD_GAP_SECONDS = 0.1
PHRASE_GAP_SECONDS = 0.6
PITCHES = dict(zip(string.ascii_lowercase, np.geomspace(400, 3800, 26)))

PLAIN_LETTERS = "abcdefghijklmnop"
SLOW = "q"  # each step takes 50 ms
MARKUP = "r"  # it is written as MARKUP_TEXT
GERMAN = "s"  # the window is detected as German. In German, each word ends with "!"
FAINTLY_FRENCH = "t"  # the window is detected as French, with little confidence
NOT_FINITE = "u"  # the logits are not finite
UNSURE = "v"  # below a temperature of 0.2, the logprobs are low
NOISE = "w"  # the window is said to have no speech, and the logprobs are low
STOPS = "x"  # the answer ends with this phrase, and gives its end a word too early
BREAKS_OFF = "y"  # the answer ends by opening the next phrase
LOOPS = "z"  # below a temperature of 0.4, the answer repeats itself
MARKUP_TEXT = "<i>1 --> 2</i> &amp;\n\n{\\an8}\\N"


class Phrase(NamedTuple):
    letters: str
    start: float
    end: float


def phrases_of(count, seed=0):
    """Words of plain letters, each of which is said as a phrase."""
    chance = np.random.default_rng(seed)
    return ["".join(chance.choice(list(PLAIN_LETTERS), chance.integers(4, 12))) for _ in range(count)]


def beep(script):
    """The samples and the phrases of a list of phrases and of seconds of silence."""
    pieces = []
    phrases = []
    times = np.arange(round(WORD_SECONDS * RATE)) / RATE
    envelope = 0.3 * np.minimum(1, np.minimum(times, times[::-1]) / 0.02)
    for entry in script:
        if not isinstance(entry, str):
            pieces.append(np.zeros(round(entry * RATE)))
            continue
        start = sum(map(len, pieces)) / RATE
        for letter in entry:
            pieces += [envelope * np.sin(2 * np.pi * PITCHES[letter] * times), np.zeros(round(WORD_GAP_SECONDS * RATE))]
        phrases.append(Phrase(entry, start, end=sum(map(len, pieces)) / RATE - WORD_GAP_SECONDS))
        pieces.append(np.zeros(round((PHRASE_GAP_SECONDS - WORD_GAP_SECONDS) * RATE)))
    return np.concatenate(pieces).astype(np.float32), phrases


def recording(*script, container="wav", codec="pcm_s16le"):
    return audio_file(beep(script)[0], RATE, container, codec)


def spelled(*script):
    """The text that it should give."""
    return " ".join(letter for entry in script if isinstance(entry, str) for letter in entry)


class Listener(scripted.Script):
    def __init__(self, engine_config):
        super().__init__(engine_config)
        self.tokenizer = engine_config.checkpoint.tokenizer
        self.ids = self.tokenizer.get_vocab()
        filters = engine_config.checkpoint.preprocessor("audio").mel_filters  # [frequencies, mel bins]
        frequencies = np.linspace(0, RATE / 2, len(filters))
        centres = frequencies @ filters / np.maximum(filters.sum(axis=0), 1e-9)
        pitches = np.array(list(PITCHES.values()))
        self.letter_of_bin = np.abs(centres[:, None] - pitches).argmin(axis=1)
        self.heard = {}  # by the first row of a page of the encoder cache
        self.requests = {}  # by slot: the tokens so far, and the phrases
        self.answers = {}

    def encode(self, encoder_cache, kwargs, rows):
        (mel,) = kwargs["input_features"]
        loud_frames = np.flatnonzero(mel.max(axis=0) > 1.1)
        phrases = []
        for frames in np.split(loud_frames, np.flatnonzero(np.diff(loud_frames) > 1) + 1):
            if len(frames) < 5:
                continue
            letter = string.ascii_lowercase[self.letter_of_bin[mel[:, frames].mean(axis=1).argmax()]]
            word = Phrase(letter, frames[0] / FRAMES_PER_SECOND, frames[-1] / FRAMES_PER_SECOND)
            if phrases and word.start - phrases[-1].end < PHRASE_GAP_SECONDS / 2:
                phrases[-1] = Phrase(phrases[-1].letters + letter, phrases[-1].start, word.end)
            else:
                phrases.append(word)
        self.heard[rows[0]] = tuple(phrases)
        return encoder_cache

    def decode(self, packing, pages, encoder_cache, last_token, last_hidden, packed, page_tables):
        batch = packing.unpack(packed)
        page_size = self.shapes.page_size
        pages[batch.slot_mapping[0]] = np.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
        for slot in np.flatnonzero(batch.logits_indices != KEEP):
            request = np.searchsorted(batch.query_start_loc, batch.logits_indices[slot], side="right") - 1
            context = np.arange(batch.seq_lens[0, request])
            tokens = pages[page_tables[0][request, context // page_size] * page_size + context % page_size]
            first_row = batch.cross_attention.page_table[request, 0] * self.shapes.encoder_page_size
            self.requests[slot] = (tokens.astype(int).tolist(), self.heard[first_row])
        return last_hidden, pages

    def sample(self, packing, slots, hidden, packed, bitmask):
        metadata = packing.unpack(packed)
        table = np.zeros((len(packed), 3 + 2 * MAX_LOGPROBS), np.int32)
        for row in np.flatnonzero(metadata.slot < self.shapes.max_num_seqs):
            tokens, phrases = self.requests[metadata.slot[row]]
            letters = "".join(phrase.letters for phrase in phrases)
            temperature = round(float(metadata.temperature[row]), 3)
            num_written = metadata.num_output_tokens[row]
            logprobs = np.full(self.vocab, -30, np.float32)
            if metadata.logprobs[row] == MAX_LOGPROBS:
                token = self.ids["<|de|>" if GERMAN in letters else "<|fr|>" if FAINTLY_FRENCH in letters else "<|en|>"]
                logprobs[token] = np.log(0.3 if {FAINTLY_FRENCH, NOISE} & set(letters) else 0.9)
                logprobs[self.ids["<|nospeech|>"]] = np.log(0.55 if NOISE in letters else 0.01)
            else:
                key = (tuple(tokens[: len(tokens) - num_written]), phrases, temperature)
                answer = self.answers.get(key) or self.answers.setdefault(key, self.answer(*key))
                token = answer[num_written] if num_written < len(answer) else self.ids["<|endoftext|>"]
                is_unsure = NOISE in letters or (UNSURE in letters and temperature < 0.2)
                logprobs[token] = -3 if is_unsure or not num_written else -0.25
            if SLOW in letters:
                time.sleep(0.05)
            slots.last_token[metadata.slot[row]] = token
            bits = logprobs.view(np.int32)
            top = np.argsort(-logprobs)[:MAX_LOGPROBS]
            table[row] = [token, bits[token], 1, *top, *bits[top]]
            if NOT_FINITE in letters:
                table[row, 0] = NON_FINITE
        return table.view(scripted.Result), slots

    def answer(self, prompt, phrases, temperature):
        """A translation is in capitals. Earlier text in the prompt is said again, before the first word."""
        start_index = prompt.index(self.ids["<|startoftranscript|>"])
        earlier_text = self.tokenizer.decode(prompt[1:start_index])
        ending = "!" if self.ids["<|de|>"] in prompt else ""
        tokens = []
        for phrase, following in itertools.zip_longest(phrases, phrases[1:]):
            text = "".join(f" {MARKUP_TEXT if letter == MARKUP else letter}{ending}" for letter in phrase.letters)
            if self.ids["<|translate|>"] in prompt:
                text = text.upper()
            if LOOPS in phrase.letters and temperature < 0.4:
                text *= 100
            stops = STOPS in phrase.letters and following
            end = phrase.end - (WORD_SECONDS + WORD_GAP_SECONDS if stops else 0)
            text_ids = self.tokenizer.encode(text if tokens else earlier_text + text, add_special_tokens=False)
            tokens += [self.timestamp(phrase.start), *text_ids, self.timestamp(end)]
            if stops:
                break
            if BREAKS_OFF in phrase.letters and following:
                return [*tokens, self.timestamp(following.start)]
        return tokens

    def timestamp(self, seconds):
        return self.ids["<|0.00|>"] + round(seconds * 50)


if __name__ == "__main__":
    scripted.Script = Listener
    scripted.run_scripted_engine()
