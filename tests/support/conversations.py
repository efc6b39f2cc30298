"""Media and chats that suit each family."""

from tests.support.asking import chat, film, photo, sound
from tests.support.checkpoints import BUILDERS, MODALITIES, ONE_IMAGE
from tpu_mm.inputs.chat import Chat
from tpu_mm.scheduling.limits import ENCODER_PAGE_SIZE, pages_for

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
    texts = ["Hi", "What is the weather like there at this time of the year, in the hills?", "Ünïcödé 猫"]
    if family not in MULTIMODAL:
        return [[{"role": "user", "content": text}] for text in [*texts, texts[1] * 2]]
    large, middling, small = samples(MODALITIES[family][0])
    several = chat("First ", middling, *([] if family in ONE_IMAGE else [" then ", small, middling]), "Compare.")
    chats = [chat(texts[1]), chat(large, texts[1]), several, chat(small, texts[2]), chat(large, texts[0])]
    if "video" in MODALITIES[family]:
        long, tall, short = samples("video")
        chats += [chat(long, texts[0]), chat("See ", tall, "Go")]
        short = film("rocket", 4, (60, 40), fps=30) if family.startswith(("Llava", "InternVL")) else short  # it stacks
        # transformers takes no image beside a video for these two.
        chats += [chat(short, small, " and ", tall, "?")] * (family not in ("SmolVLM2", "Molmo2"))
    return chats


def least_pool(llm, chats):
    """In pages: what the largest item needs, or all the items of a prompt if a span may hold them."""
    together = sum if llm._engine.engine_config.model.longest_span else max
    prompts = [llm._engine.preprocessor.prepare(Chat(each)) for each in chats]
    return max(
        together([0, *(pages_for(p.item.num_embeds, ENCODER_PAGE_SIZE) for p in prompt.placeholders)])
        for prompt in prompts
    )
