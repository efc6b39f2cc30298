"""Video and audio through the LLM class: their forms, their lengths and their limits."""

import base64

import numpy as np
import pytest
import soxr
from transformers.video_utils import load_video

from tests.support.asking import assert_same, chat, chosen_logprobs, film, greedy, limited, photo, sound
from tests.support.checkpoints import BUILDERS, MODALITIES
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.media_files import LOSSLESS, audio_file, video_file
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.video import load_video as our_video
from tpu_mm.runner.memory_plan import plan_memory

watchers = pytest.mark.parametrize("family", [family for family in BUILDERS if "video" in MODALITIES[family]])
listeners = pytest.mark.parametrize("family", [family for family in BUILDERS if "audio" in MODALITIES[family]])


def asking(modality, source):
    return [{"role": "user", "content": [{"type": modality, modality: source}, {"type": "text", "text": "Hi"}]}]


def pieces(plans):
    return [encode.unit for plan in plans for encode in plan.encoder_inputs]


@watchers
def test_a_file_is_sampled_as_transformers_samples_it(family, llm_of, transformers_of, tmp_path):
    (path := tmp_path / "clip.mov").write_bytes(video_file(film("cat", 23, (64, 64))[0], 10, **LOSSLESS))
    reference = transformers_of(family)
    videos = reference.processor.video_processor
    choose, options = videos.sample_frames, {} if videos.fps or videos.num_frames else {"fps": 2}
    frames, known = load_video(
        str(path), backend="pyav", sample_indices_fn=lambda metadata, **_: choose(metadata, **options)
    )
    assert 1 < len(frames) < 23
    inputs = reference.inputs(chat((frames, dict(known) | {"frames_indices": [*map(int, known.frames_indices)]}), "Hi"))
    reference.assert_matches(llm_of(family).chat(asking("video", path), greedy())[0], inputs)


@watchers
def test_one_frame_and_any_odd_count_run(family, llm_of, transformers_of):
    llm, reference, (frames, known) = llm_of(family), transformers_of(family), film("cat", 3, (64, 64))
    one, three = llm.chat([asking("video", frames[:1]), chat((frames, known), "Hi")], greedy())
    reference.assert_matches(three, reference.inputs(chat((frames, known), "Hi")))
    twice = 2 if family.startswith(("Qwen", "Glm")) else 1  # their patches are two frames deep
    still = frames[[0] * twice], {"fps": 24, "frames_indices": [0] * twice}
    reference.assert_matches(one, reference.inputs(chat(still, "Hi")))


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen25VL"])
def test_a_long_video_is_scaled_to_fit_and_encoded_over_several_steps(family, llm_of, transformers_of, compiles):
    llm, reference, video = llm_of(family), transformers_of(family), film("cat", 41, (112, 112))
    compiles.clear()
    with limited(llm, max_num_encoder_embeds=36) as plans:
        (output,) = llm.chat(chat(video, "Hi"), greedy())
    assert [piece.num_embeds for piece in pieces(plans)] == [9] * 21 and compiles == []
    assert max(len(plan.encoder_inputs) for plan in plans) == 4
    size = {"shortest_edge": 56 * 56, "longest_edge": 192 // 21 * 28 * 28}  # three quarters of the context
    reference.assert_matches(output, reference.inputs(chat(video, "Hi"), size=size))


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen3VL", "Glm4v"])
def test_a_long_file_loses_frames_unless_a_rate_is_asked_for(family, llm_of):
    llm, messages = llm_of(family), asking("video", video_file(film("cat", 300, (192, 128))[0], 1))
    with limited(llm) as plans:
        llm.chat(messages, greedy(1))
    assert len(pieces(plans)) > 1 and 32 < sum(piece.num_embeds for piece in pieces(plans)) <= 192
    with limited(llm) as plans:
        llm.chat(messages, greedy(1), mm_processor_kwargs={"num_frames": 4})
    assert len(pieces(plans)) == 2
    with pytest.raises(ValueError, match=r"video 1 has 300 frames, .* --max-model-len \(256\) .* num_frames"):
        llm.chat(messages, mm_processor_kwargs={"fps": 1})


@watchers
@pytest.mark.parametrize("wanted", [1, 3])
def test_num_frames_takes_so_many_from_the_whole_video(family, wanted, llm_of):
    maker, frames = llm_of(family)._engine.engine_config.mm_processor.processors["video"], film("cat", 9, (64, 64))[0]
    (chosen,) = maker.arguments(our_video(frames, ""), "", {"num_frames": wanted})["videos"]
    np.testing.assert_array_equal(chosen[:wanted], frames[::4][:wanted])


def test_a_requests_option_replaces_the_engines_for_the_same_thing(checkpoint_of):
    options = {"max_pixels": 112 * 112, "fps": 1}
    media = EngineConfig(
        load_config({"model": checkpoint_of("Qwen2VL"), **SMALL, "mm_processor_kwargs": options})
    ).mm_processor
    overrides = {"size": {"shortest_edge": 28 * 28, "longest_edge": 56 * 56}, "num_frames": 4}
    (item,) = media.items({"video": [film("cat", 9, (200, 200))]}, overrides)
    assert [piece.num_embeds for piece in item.units] == [4, 4]


def test_the_buckets_hold_an_image_that_is_enlarged_past_max_pixels(checkpoint_of):
    options = dict.fromkeys(["min_pixels", "max_pixels"], 64 * 28 * 28)
    media = EngineConfig(
        load_config({"model": checkpoint_of("Qwen2VL"), **SMALL, "mm_processor_kwargs": options})
    ).mm_processor
    items = media.items({"image": [photo("cat", size) for size in [(100, 75), (400, 21)]]})
    assert [item.num_embeds for item in items] == [70, 70]


def test_fps_may_list_each_videos_rate(llm_of):
    llm, frames = llm_of("Qwen25VL"), film("cat", 4, (56, 56))[0]
    listed = llm.chat(
        [{"role": "user", "content": [{"type": "video", "video": frames}] * 2}],
        greedy(),
        mm_processor_kwargs={"fps": [0.5, 4]},
    )
    assert_same(listed, llm.chat(chat((frames, {"fps": 0.5}), (frames, {"fps": 4})), greedy()))


def test_a_videos_clock_reaches_its_positions_and_its_cache_key(llm_of):
    llm, (frames, _) = llm_of("Qwen25VL"), film("cat", 6, (84, 84))
    slow, fast = (llm.chat(chat((frames, {"fps": fps}), "Hi"), greedy(1))[0] for fps in (0.5, 4))
    assert slow.prompt_token_ids == fast.prompt_token_ids and fast.num_cached_tokens == 0
    assert abs(chosen_logprobs(slow) - chosen_logprobs(fast)).max() > 0.01
    assert_same(llm.chat(asking("video", frames), greedy(1), mm_processor_kwargs={"fps": 0.5}), [slow])


def test_options_go_to_the_modalities_that_know_them(llm_of):
    def rows(**options):
        with limited(llm := llm_of("Qwen3VL")) as plans:
            llm.chat(chat(photo("cat", (160, 160)), film("cat", 2, (160, 160))), greedy(1), mm_processor_kwargs=options)
        return [piece.num_embeds for piece in pieces(plans)]

    small = {"max_pixels": 96 * 96}
    assert [rows(), rows(fps=3, **small), rows(videos_kwargs=small), rows(images_kwargs=small)] == [
        [25, 25],
        [9, 9],
        [25, 9],
        [9, 25],
    ]


def test_several_videos_and_a_list_of_frames_are_told_apart(llm_of):
    llm, (frames, _) = llm_of("Qwen2VL"), film("cat", 2, (56, 56))
    ones = frames, [frames], list(frames), (frames, {}), frames[None]
    outputs = llm.generate([{"prompt": "<|video_pad|>", "multi_modal_data": {"video": x}} for x in ones], greedy())
    assert_same(outputs, outputs[:1] * len(ones))
    twos = [frames, frames], [list(frames), (frames, {})], np.stack([frames] * 2)
    outputs = llm.generate([{"prompt": "<|video_pad|>" * 2, "multi_modal_data": {"video": x}} for x in twos], greedy())
    assert_same(outputs, outputs[:1] * len(twos))


@listeners
def test_audio_at_another_rate_or_in_a_file_or_a_url_is_the_same(family, llm_of):
    llm, samples = llm_of(family), soxr.resample(sound(1.3)[0], 16000, 44100)
    text = base64.b64encode(audio_file(samples, 44100)).decode()
    parts = [
        {"type": "audio", "audio": (samples, 44100)},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
    ]
    expected = llm.chat(chat((soxr.resample(samples, 44100, 16000), 16000)), greedy())
    assert_same(llm.chat([[{"role": "user", "content": [part]}] for part in parts], greedy()), expected * 3)


@listeners
@pytest.mark.parametrize("seconds", [0.08, 0.09, 0.1, 0.161, 1.98, 1.99, 2, 2.08, 4, 5.55])
def test_every_length_around_a_row_and_a_window_matches(family, seconds, llm_of, transformers_of):
    reference, messages = transformers_of(family), chat(sound(seconds, start=0.3), "Hi")
    reference.assert_matches(llm_of(family).chat(messages, greedy(2))[0], reference.inputs(messages))


@listeners
@pytest.mark.parametrize("seconds", [1 / 16000, 2.001, 4.5])
def test_the_last_moment_of_any_clip_is_heard(family, seconds, llm_of):
    samples, rate = sound(seconds)
    tail = np.zeros(320 if family == "Gemma4E" else 0)  # its processor takes only whole frames of 20 ms
    clips = [np.concatenate([samples[:-1], [last], tail]) for last in (-1, 99)]
    first, second = llm_of(family).chat([chat((clip, rate)) for clip in clips], greedy(1))
    assert abs(chosen_logprobs(first) - chosen_logprobs(second)).max() > 1e-3


@pytest.mark.parametrize(
    ("family", "text", "media", "options", "message"),
    [
        ("Qwen2Audio", "<|AUDIO|>", {"audio": sound(20)}, {}, r"audio 1 lasts 20 s, .* --max-model-len \(256\)"),
        ("Qwen2Audio", "<|AUDIO|>" + "a" * 99, {"audio": sound(8)}, {}, r"299 tokens \(200 of them for audio\)"),
        ("Qwen2Audio", "<|AUDIO|>", {"audio": [sound(1)] * 2}, {}, r"1 <\|AUDIO\|> placeholder\(s\) for 2 audio"),
        ("Qwen2Audio", "<|AUDIO|>", {"audio": sound(1)}, {"truncation": True}, "has no option truncation"),
        ("Qwen2Audio", "<|AUDIO|>", {"audio": sound(1)}, {"sampling_rate": 8000}, "sampling_rate is the model's"),
        ("Qwen2Audio", "<|AUDIO|>", {"image": photo("cat")}, {}, "an image, but this model takes only text and audio"),
        ("Ultravox", "<|audio|>", {}, {}, "outside the vocabulary"),
        ("SmolVLM2", "none", {"video": film("cat", 2, (9, 9))}, {}, r"0 <video> placeholder\(s\) for 1 video"),
        ("SmolVLM2", "<video><image>", {"video": film("cat", 2, (9, 9))}, {}, r"1 <image> placeholder\(s\) with no"),
        ("Qwen2VL", "<|video_pad|>", {"video": film("cat", 2, (9, 9))}, {"fps": "x"}, "fps must be a number above 0"),
        ("Qwen2VL", "<|video_pad|>", {"video": film("cat", 2, (400, 400))}, {"max_pixels": 10**6}, "compiled for 128"),
        (
            "Pixtral",
            "[IMG]",
            {"image": photo("cat")},
            {"size": {"longest_edge": 160}},
            "compiled for 64; .* raise size",
        ),
    ],
)
def test_bad_media_is_refused_by_name(family, text, media, options, message, llm_of):
    with pytest.raises(ValueError, match=message):
        llm_of(family).generate({"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options})


def cost(folder, **limits):
    engine_config = EngineConfig(load_config({"model": folder, **SMALL, "limit_mm_per_prompt": limits}))
    encodes = {graph.name.split("-")[1] for graph in engine_config.graphs() if graph.name.startswith("encode")}
    return (
        encodes,
        plan_memory(engine_config.model, engine_config.layout, engine_config.shapes),
        set(engine_config.layout.param_sources),
    )


@pytest.mark.parametrize("family", [family for family in BUILDERS if MODALITIES[family]])
def test_modalities_that_are_off_cost_no_graph_and_no_memory(family, checkpoint_of):
    _, usual, every = cost(checkpoint_of(family))
    encodes, plan, held = cost(checkpoint_of(family), **dict.fromkeys(MODALITIES[family], 0))
    assert not encodes and plan.embedding_pool == 0 and plan.weights < usual.weights
    cross_layers = tuple(name.partition("cross_attn.")[0] for name in every if ".cross_attn.q_proj" in name)
    assert held == {name for name in every if name.startswith("decoder.") and not name.startswith(cross_layers)}


def test_images_and_video_share_one_set_of_graphs(checkpoint_of):
    limits = {}, {"video": 0}, {"image": 0}
    assert [cost(checkpoint_of("Qwen3VL"), **each)[0] for each in limits] == [{"image", "embeddings"}] * 2 + [{"video"}]


@pytest.mark.parametrize("limits", [{"image": 0}, {"image": 0, "video": 0}])
def test_what_is_left_on_answers_the_same(limits, checkpoint_of, llm_of):
    chats = [chat("Hello"), *[chat(film("cat", 3, (90, 60)), "Hi")] * ("video" not in limits)]
    with few_quick_graphs():
        llm = LLM(checkpoint_of("Qwen3VL"), **SMALL, limit_mm_per_prompt=limits)
    assert_same(llm.chat(chats, greedy()), llm_of("Qwen3VL").chat(chats, greedy()))
    with pytest.raises(ValueError, match=r"1 image\(s\); --limit-mm-per-prompt allows 0"):
        llm.chat(chat(photo("cat")))
