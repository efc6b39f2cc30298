"""The published Smol models, granite-docling, GPT-2 and whisper-tiny against transformers, in float32."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from transformers.video_utils import load_video

from tests.support.asking import EXAMPLES, PHOTOS, chat, flags, greedy, limited, photo, run_command, sound
from tests.support.checkpoints.audio import ultravox
from tests.support.fixtures import two_buckets
from tests.support.transformers_side import Transformers
from tests.support.ultravox import Ultravox
from tests.support.whisper_side import START, TIMED, UNTIMED, TransformersWhisper, heard
from tpu_mm import LLM, SamplingParams

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
CLIP = EXAMPLES / "clip.mp4"
GPT2 = "openai-community/gpt2"
WHISPER = "openai/whisper-tiny"
FEW_BUCKETS = {"max_model_len": 2048, "max_num_batched_tokens": 16, "max_num_seqs": 4}
ONE_TILE = {"size": {"longest_edge": 512}}


@pytest.fixture(scope="module")
def smolvlm():
    return LLM(SMOLVLM, **FEW_BUCKETS), Transformers(SMOLVLM)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        pytest.param(["What is the capital of France?"], {}, id="text"),
        pytest.param([photo("cat"), "What is in this picture?"], ONE_TILE, id="one image"),
        pytest.param([photo("coffee"), "and", photo("rocket"), "How do they differ?"], ONE_TILE, id="several images"),
        pytest.param([photo("rocket"), "Describe this."], {}, id="default tiling"),
    ],
)
def test_smolvlm_matches_transformers(smolvlm, content, options):
    llm, reference = smolvlm
    (output,) = llm.chat(chat(*content), greedy(16), mm_processor_kwargs=options)
    reference.assert_matches(output, reference.inputs(chat(*content), **options))


def test_the_command_describes_a_photo_as_the_library_does(smolvlm):
    question = "What is in this picture?"
    size = '{"size": {"longest_edge": 512}}'
    params = SamplingParams(temperature=0, max_tokens=99)
    answer = smolvlm[0].chat(chat(photo("cat"), question), params, mm_processor_kwargs=ONE_TILE)[0].outputs[0]
    assert "cat" in answer.text.lower() and answer.finish_reason == "stop"

    options = flags(FEW_BUCKETS | {"mm_processor_kwargs": size})
    done = run_command("generate", *options, "--require-bundle", "--image", PHOTOS / "cat.jpg", question)
    assert (done.returncode, done.stdout) == (0, answer.text.lstrip() + "\n"), done.stderr


def test_smolvlm2_describes_a_clip_with_transformers_own_tokens():
    """Each side reads the file and chooses its frames."""
    question = {"type": "text", "text": "Describe this video."}
    with two_buckets():
        llm = LLM(SMOLVLM2, **FEW_BUCKETS)
    (output,) = llm.chat([{"role": "user", "content": [{"type": "video", "video": CLIP}, question]}], greedy(24))
    assert "cat" in output.outputs[0].text.lower()

    reference = Transformers(SMOLVLM2)
    processor = reference.processor
    frames, metadata = load_video(str(CLIP), backend="pyav", sample_indices_fn=processor.video_processor.sample_frames)
    assert 1 < len(frames) < metadata.total_num_frames
    messages = [{"role": "user", "content": [{"type": "video"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=[text], videos=[frames], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )
    reference.assert_matches(output, inputs)


def test_granite_docling_converts_a_page_as_transformers_does():
    title, sentence = "Introduction", "This page has one short sentence."
    page = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(page)
    pen.text((40, 40), title, fill="black", font=ImageFont.load_default(32))
    pen.text((40, 110), sentence, fill="black", font=ImageFont.load_default(24))
    messages = chat(page, "Convert this page to docling.")
    with two_buckets():
        llm = LLM(DOCLING, **FEW_BUCKETS | {"max_model_len": 256}, enable_mm_embeds=False)
    params = greedy(64, ignore_eos=False, skip_special_tokens=False)
    (output,) = llm.chat(messages, params, mm_processor_kwargs=ONE_TILE)

    answer = output.outputs[0]
    assert answer.finish_reason == "stop"
    assert answer.text.startswith("<doctag>") and f">{title}</" in answer.text and f">{sentence}</" in answer.text
    reference = Transformers(DOCLING)
    reference.assert_matches(output, reference.inputs(messages, **ONE_TILE))


def test_the_audio_tower_matches_whisper_tiny_on_speech(tmp_path):
    """In an Ultravox that, like v0.3, names Whisper's own checkpoint and has its last norm after the projector."""
    ultravox(tmp_path, audio_model_id=WHISPER, projector_ln_mid=False)
    with two_buckets():
        llm = LLM(tmp_path, **FEW_BUCKETS)
    reference = Ultravox(tmp_path)
    for clip in sound(2.1), sound(30), sound(33.07):  # 30 s is the window, which transformers' encoder takes as it is
        with limited(llm) as steps:
            (output,) = llm.chat(chat(clip, "What is said?"), greedy())
        rows = np.concatenate([encode.cache_rows for step in steps for encode in step.encoder_inputs])
        np.testing.assert_allclose(
            np.asarray(llm._engine.core.executor._encoder_cache)[rows], reference.whole.hear(clip[0]), atol=1e-3
        )
        reference.assert_matches(output, reference.inputs(chat(clip, "What is said?")))


def test_whisper_tiny_transcribes_with_transformers_own_tokens():
    with two_buckets():
        llm = LLM(WHISPER, **FEW_BUCKETS | {"max_model_len": 448})
    reference = TransformersWhisper(WHISPER)
    cases = [
        (text, clip, {"language": "en", "return_timestamps": text == TIMED})
        for text in (TIMED, UNTIMED)
        for clip in (sound(2.1), sound(9, start=0.7), sound(29.9))
    ]
    cases.append((f"{START}<|de|><|translate|><|notimestamps|>", sound(2.1), {"language": "de", "task": "translate"}))
    outputs = llm.generate([heard(text, clip) for text, clip, _ in cases], greedy(48, ignore_eos=False))
    for output, (_, clip, settings) in zip(outputs, cases, strict=True):
        reference.assert_matches(output, clip, 48, **settings)
    assert outputs[0].outputs[0].finish_reason == "stop" and "<|" not in outputs[0].outputs[0].text

    (bare,) = llm.generate(heard(START, sound(2.1)), greedy(48, ignore_eos=False))  # as in vLLM's example
    assert bare.prompt_token_ids + bare.outputs[0].token_ids[:3] == outputs[3].prompt_token_ids


def test_smollm_matches_transformers():
    with two_buckets():
        llm = LLM(SMOLLM, **FEW_BUCKETS)
        reference = Transformers(SMOLLM)
    chats = [[{"role": "user", "content": text}] for text in ("Name three rivers.", "Write a haiku about snow. " * 8)]
    for output, messages in zip(llm.chat(chats, greedy(24)), chats, strict=True):
        reference.assert_matches(output, reference.inputs(messages))


def test_gpt2_matches_transformers():
    with two_buckets():
        llm = LLM(GPT2, **FEW_BUCKETS | {"max_model_len": 1024})
        reference = Transformers(GPT2)
    texts = ["The capital of France is", "It was a dark and stormy night, and the rain fell in torrents. " * 3]
    for output, text in zip(llm.generate(texts, greedy(24)), texts, strict=True):
        reference.assert_matches(output, reference.from_text(text))


@pytest.mark.exhaustive
def test_smolvlm_in_bfloat16_passes_the_check():
    options = flags(FEW_BUCKETS | {"mm_processor_kwargs": '{"size": {"longest_edge": 512}}'})
    done = run_command("check", "--dtype", "bfloat16", "--max-tokens", "64", *options)
    assert done.returncode == 0, done.stdout + done.stderr
