"""What generate makes of documents, a system message and a schema. The engine is scripted."""

import json

import pytest

from tests.support.asking import chat, flags
from tests.support.documents import SHEETS, pdf_of, tiff_of
from tests.support.servers import FEW_OPTIONS
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.main import run


@pytest.fixture
def generate(scripted, checkpoint_of, capsys):
    def command(*words):
        status = run(["generate", *flags(FEW_OPTIONS | {"model": checkpoint_of("SmolVLM2")}), *map(str, words)])
        out, err = capsys.readouterr()
        return out.removesuffix("\n") if status == 0 else err

    return command


def test_documents_and_a_system_message_are_asked_as_the_library_asks_them(generate, checkpoint_of, tmp_path):
    (pdf := tmp_path / "a.pdf").write_bytes(pdf_of(SHEETS))
    (tiff := tmp_path / "b.tif").write_bytes(tiff_of(SHEETS))
    pictures = [sheet.picture() for sheet in (*SHEETS, SHEETS[1])]
    messages = [{"role": "system", "content": "Be brief."}, *chat(*pictures, "Hi")]
    llm = LLM(checkpoint_of("SmolVLM2"), **FEW_OPTIONS)
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    words = "--image", pdf, "--image", f"{tiff}#page=2", "--max-tokens=12", "--ignore-eos", "Hi"
    assert generate("--system=Be brief.", *words) == output.outputs[0].text.lstrip() != generate(*words)
    assert f"image {pdf} takes the prompt over the limit of 2 pages" in generate("--max-document-pages=2", *words)


def test_the_answer_follows_a_schema(generate, tmp_path):
    schema = {"properties": {"paid": {"type": "boolean"}}, "required": ["paid"], "additionalProperties": False}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema | {"type": "object"}))
    assert json.loads(generate("--json-schema", path, "Is it paid?")) in ({"paid": True}, {"paid": False})
