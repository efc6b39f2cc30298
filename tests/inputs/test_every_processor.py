"""What a server asks of each family's inputs. Nothing is compiled."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import chat, film, photo, sound
from tests.support.checkpoints import MODALITIES
from tpu_mm import StructuredOutputsParams
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.grammar_worker import start_matcher
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.multimodal import check_processor_options


@pytest.mark.parametrize("family", [family for family, modalities in MODALITIES.items() if modalities])
def test_odd_sizes_threads_forms_and_hostile_options(family, checkpoint_of):
    engine_config = EngineConfig(load_config({"model": checkpoint_of(family), "mm_processor_cache_gb": 0}))
    media = {
        "image": [photo("cat", size) for size in [(1, 1), (300, 3), (3, 300)]],
        "video": [film("cat", 1, (64, 48))],
        "audio": [sound(0.001), sound(1)],
    }
    chats = [Chat(chat(each, "Hi")) for modality in MODALITIES[family] for each in media[modality]]
    chats.append(Chat(chat("Words " * 20)))
    alone = [engine_config.preprocessor.prepare(each).token_ids for each in chats]
    with ThreadPoolExecutor(4) as threads:
        assert [each.token_ids for each in threads.map(engine_config.preprocessor.prepare, chats * 4)] == alone * 4
    assert any(
        start_matcher(engine_config.grammars.tokenizer, StructuredOutputsParams(regex="[a-z]")).compute_bitmask()
    )

    for options in ({"size": {"shortest_edge": 10**10}}, {"min_pixels": 1e10}, {"max_patches": 10**6}, {"pad_size": 9}):
        with pytest.raises(ValueError, match=f"mm_processor_kwargs: .*{next(iter(options))}"):
            check_processor_options(engine_config.mm_processor, options, MODALITIES[family])
