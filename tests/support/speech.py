"""Synthetic speech from espeak-ng, and the word error rate."""

import io
import random
import re
import subprocess
import wave

import numpy as np
import soxr

RATE = 16000

PEOPLE = "the farmer, my sister, the old doctor, our teacher, a young soldier, the captain, his mother, the little girl"
PEOPLE += ", your brother, the president, an engineer, the driver, a student, her husband, the police officer"
ACTIONS = "opened the window, carried a heavy basket, painted the kitchen, bought some apples, lost an umbrella"
ACTIONS += ", repaired the bicycle, read the newspaper, cooked a wonderful dinner, found a golden key, played the piano"
ACTIONS += ", answered the telephone, visited the museum, washed the dishes, sold a beautiful picture, wrote a letter"
ACTIONS += ", planted some flowers, finished the report, watched the television, ordered a cup of coffee"
TIMES = "on Monday morning, before the winter, after the meeting, during the holiday, last September, at midnight"
TIMES += ", yesterday afternoon, in the summer, early on Saturday, after breakfast, a long time ago, the next day"
REASONS = "it was raining, nobody else was there, the children were sleeping, the train was late, the shop was closed"
REASONS += ", everyone was waiting, the weather had changed, there was nothing to do, the music had stopped"
FORMS = (
    "{person} {action} {time}.",
    "{time}, {person} {action}, because {reason}.",
    "{person} {action} while {other} {other_action}.",
    "although {reason}, {person} {action} {time}.",
    "do you know why {person} {action}?",
    "{person} said that {reason}, and then {action}.",
)


def sentences(count, seed=0):
    chance = random.Random(seed)
    written = []
    for _ in range(count):
        person, other = chance.sample(PEOPLE.split(", "), 2)
        action, other_action = chance.sample(ACTIONS.split(", "), 2)
        sentence = chance.choice(FORMS).format(
            person=person,
            other=other,
            action=action,
            other_action=other_action,
            time=chance.choice(TIMES.split(", ")),
            reason=chance.choice(REASONS.split(", ")),
        )
        written.append(sentence[0].upper() + sentence[1:])
    return " ".join(written)


def speak(text, voice="en-us"):
    """float32 samples at RATE."""
    command = ["espeak-ng", "-v", voice, "-s", "160", "--stdout"]
    with wave.open(
        io.BytesIO(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    ) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15
        return soxr.resample(samples, file.getframerate(), RATE)


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(spoken, heard):
    """The fewest words to change, add or drop, as a share of those that were spoken."""
    spoken_words = words(spoken)
    heard_words = np.array(words(heard), str)
    steps = np.arange(len(heard_words) + 1)
    distances = steps
    for count, word in enumerate(spoken_words, 1):
        changed_or_dropped = np.minimum(distances[:-1] + (heard_words != word), distances[1:] + 1)
        distances = np.minimum.accumulate(np.append(count, changed_or_dropped) - steps) + steps
    return distances[-1] / len(spoken_words)
