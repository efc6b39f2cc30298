"""Media and chats that suit each family."""

from tests.support.asking import chat, film, photo, sound
from tests.support.checkpoints import BUILDERS, MODALITIES, ONE_CLIP, ONE_IMAGE
from tpu_mm.inputs.chat import Chat
from tpu_mm.scheduling.cache_groups import pages_for

MULTIMODAL = [family for family in BUILDERS if MODALITIES[family]]


def samples(modality):
    """A large, a middling and a small one. Two videos have an odd count of frames, and one clip is over a window."""
    if modality == "image":
        return photo("cat"), photo("coffee", (90, 200)), photo("rocket", (60, 40))
    if modality == "video":
        return film("cat", 3, (140, 90)), film("coffee", 4, (56, 90), fps=0.7), film("rocket", 2, (60, 40), fps=30)
    return sound(2.53), sound(1.01, start=0.5), sound(0.25, start=1)


def of_any_size(modality, random):
    size = tuple(random.integers(20, 400, 2))
    if modality == "video":
        return film("cat", random.integers(1, 4), size)
    return photo("cat", size) if modality == "image" else sound(random.uniform(0.001, 4.5))


def alike(modality):
    """Two of one size."""
    if modality == "audio":
        return sound(1), sound(1, start=1)
    return [photo(name, (80, 80)) if modality == "image" else film(name, 2, (80, 80)) for name in ("cat", "coffee")]


def conversations(family):
    family = family.partition("-")[0]
    greeting = "Hi"
    question = "What is the weather like there at this time of the year, in the hills?"
    non_ascii = "Ünïcödé 猫"
    if family not in MULTIMODAL:
        return [[{"role": "user", "content": text}] for text in [greeting, question, non_ascii, question * 2]]

    large, middling, small = samples(MODALITIES[family][0])
    if family in ONE_IMAGE + ONE_CLIP:
        several = chat("First ", middling, "Compare.")
    else:
        several = chat("First ", middling, " then ", small, middling, "Compare.")
    chats = [chat(question), chat(large, question), several, chat(small, non_ascii), chat(large, greeting)]
    if "video" not in MODALITIES[family]:
        return chats

    long, tall, short = samples("video")
    chats += [chat(long, greeting), chat("See ", tall, "Go")]
    if family.startswith(("Llava", "InternVL")):  # transformers stacks their videos, which need the same length
        short = film("rocket", 4, (60, 40), fps=30)
    if family not in ("SmolVLM2", "Molmo2"):  # transformers takes no image beside a video for these two
        chats.append(chat(short, small, " and ", tall, "?"))
    if "audio" in MODALITIES[family]:
        speech, phrase, word = samples("audio")
        chats[3] = chat(speech, small, word, non_ascii)  # no more chats, since the small engine runs only eight
        chats[6] = chat(phrase, "See ", tall, "Go")
    return chats


def min_step_tokens(llm, chats):
    """7 tokens, unless a span needs more."""
    prompts = [llm._engine.preprocessor.prepare(Chat(messages)) for messages in chats]
    return max([7, *(end - start for prompt in prompts for start, end in prompt.atomic_spans)])


def min_encoder_pages(llm, chats):
    """What the largest item needs, or all the items of a prompt if a span may hold them or a token attend to them."""
    engine_config = llm._engine.engine_config
    needs_all = engine_config.model.max_span_tokens > 0 or engine_config.model.cross_attends
    page_size = engine_config.shapes.encoder_page_size
    needs = []
    for messages in chats:
        prompt = llm._engine.preprocessor.prepare(Chat(messages))
        pages = [pages_for(placeholder.item.num_embeds, page_size) for placeholder in prompt.placeholders]
        needs.append(sum(pages) if needs_all else max(pages, default=0))
    return max(needs)
