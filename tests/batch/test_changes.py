"""A job resumes after its files, its model or its settings have changed."""

import json
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.asking import photo
from tests.support.jobs import batch_words, look, many_rows, outcomes, row
from tests.support.media_files import image_file
from tests.support.servers import part, says
from tpu_mm.cli.main import run
from tpu_mm.engine import core

CAT, TURNED = (image_file(photo("cat", (60, 40)).rotate(angle)) for angle in (0, 180))
ASK = "--prompt=What?", "--max-tokens=6"


def lines(output):
    return {json.loads(line)["custom_id"]: line for line in output.read_bytes().splitlines()}


def as_format_1(output):
    ids = rb'"id":"batch_req_2_(\w{8}_\w{8})_\w{32}_(\w{24})\w*"'
    data, count = re.subn(ids, rb'"id":"batch_req_1_\1_\2"', output.read_bytes())
    assert count == data.count(b"\n")
    output.write_bytes(data)


@pytest.fixture(params=["local", "bucket", "listed bucket"])
def media(request, gcs, tmp_path, monkeypatch):
    """A folder, and a function that writes a file there, or deletes it."""
    if request.param == "listed bucket":
        monkeypatch.setattr("tpu_mm.batch.row_files.READS_BEFORE_LISTING", 1)
    (folder := tmp_path / "media").mkdir()

    def put(name, data):
        if request.param != "local":
            return gcs.put(f"media/{name}", data) if data else gcs.bucket.blob(f"media/{name}").delete()
        return (folder / name).write_bytes(data) if data else (folder / name).unlink()

    return (folder if request.param == "local" else "gs://bucket/media"), put


def test_a_changed_files_row_runs_again_and_a_deleted_files_result_stays(batch, media, tmp_path):
    (folder, put), output = media, tmp_path / "out"
    files = {"same.png": CAT, "changed.png": CAT, "deleted.png": TURNED, "mended.png": CAT[:300], "bad.png": b"?"}
    for name, data in files.items():
        put(name, data)
    assert "3 answered, 2 failed" in batch(folder, output, *ASK)[1]
    before, first = lines(output), outcomes(output.read_bytes())
    assert first["changed.png"] != first["deleted.png"]

    for name, data in {"same.png": CAT, "changed.png": TURNED, "mended.png": CAT, "new.png": CAT}.items():
        put(name, data)
    put("deleted.png", None)
    put("bad.png", None)
    status, said = batch(folder, output, *ASK)
    assert status == 0 and "5 answered, 1 failed\nthis run added 3" in said
    found = outcomes(output.read_bytes())
    assert found["changed.png"] == first["deleted.png"] and found["mended.png"] == first["same.png"]
    assert all(lines(output)[name] == before[name] for name in ("same.png", "deleted.png", "bad.png"))

    for name in ("same.png", "changed.png", "mended.png", "new.png"):
        put(name, None)
    status, said = batch(folder, output, *ASK, "--retry-errors")
    assert status == 0 and "5 answered, 0 failed\nthis run added 0" in said
    assert "another job's" in batch(folder, output, "--prompt=Who?", "--max-tokens=6")[1]
    assert "another job's" in batch(f"{folder}/s*.png", output, *ASK)[1]


def test_a_long_job_in_a_bucket_resumes_without_downloading_its_files_again(batch, gcs, tmp_path, monkeypatch):
    monkeypatch.setattr("tpu_mm.batch.row_files.READS_BEFORE_LISTING", 3)
    for number in range(8):
        gcs.put(f"media/{number}.png", CAT)
    batch("gs://bucket/media", tmp_path / "out", *ASK)
    gcs.requests.clear()
    assert "this run added 0" in batch("gs://bucket/media", tmp_path / "out", *ASK)[1]
    assert sum(".png" in path for _, path, _ in gcs.requests) == 2


def test_each_file_that_a_request_names_counts(batch, tmp_path):
    for name in ("a", "b", "c", "gone", "served"):
        (tmp_path / f"{name}.png").write_bytes(CAT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [
            row("second", messages=says(part("image", "a.png"), part("image", "b.png")), max_tokens=6),
            row("other form", messages=says({"type": "image", "image": "b.png"}), max_tokens=6),
            look("file URL", (tmp_path / "c.png").as_uri()),
            look("web", f"http://127.0.0.1:{server.server_port}/served.png"),
            look("same", "a.png"),
            look("deleted", "gone.png"),
            look("inline", CAT),
        ]
        (source := tmp_path / "in.jsonl").write_text("\n".join(rows))
        command = partial(batch, source, output := tmp_path / "out", "--allowed-media-domains=127.0.0.1")
        assert "7 answered" in command()[1]
        before = lines(output)
        for name in ("b", "c", "served"):
            (tmp_path / f"{name}.png").write_bytes(TURNED)
        (tmp_path / "gone.png").unlink()
        assert "7 answered, 0 failed\nthis run added 4" in command()[1]
        server.shutdown()
    assert {name for name, line in lines(output).items() if line == before[name]} == {"same", "deleted", "inline"}
    assert "this run added 0" in command()[1]


@pytest.fixture
def job(checkpoint_of, batch, tmp_path, capsys):
    """A finished job on a model of its own. Returns a function that runs it again."""
    shutil.copytree(checkpoint_of("SmolVLM2"), tmp_path / "model")
    (tmp_path / "in.jsonl").write_text(many_rows(3))
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    words = batch_words(tmp_path / "model", tmp_path / "in.jsonl", tmp_path / "out")

    def command(*more):
        status = run([*words, f"--chat-template={tmp_path / 'template.jinja'}", *more])
        return status, "".join(capsys.readouterr())

    assert command()[0] == 0
    return command


def edit_the_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def set_fields(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


CHANGES = {
    "weights": ("model/model.safetensors", edit_the_last_byte, "weights have changed"),
    "template": ("template.jinja", lambda file: file.write_text("{{ messages[-1].content }}"), "template has changed"),
    "config": ("model/config.json", partial(set_fields, eos_token_id=5), "config, generation config"),
    "sampling": ("model/generation_config.json", partial(set_fields, top_k=2), "config, generation config"),
    "tokenizer": ("model/tokenizer_config.json", partial(set_fields, add_bos_token=True), "tokenizer or processor"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_refused_and_the_output_is_left_as_it_is(change, job, tmp_path):
    name, edit, cause = CHANGES[change]
    edit(tmp_path / name)
    whole = (output := tmp_path / "out").read_bytes()
    for stored in (whole, whole[:-50]):
        output.write_bytes(stored)
        status, said = job()
        assert status == 2 and cause in said and output.read_bytes() == stored


def test_a_setting_is_refused_only_if_it_changes_answers(job, tmp_path):
    whole = (tmp_path / "out").read_bytes()
    for setting in ("--max-model-len=1024", "--encoder-cache-size=4096"):
        status, said = job(setting)
        assert status == 2 and setting.partition("=")[0] in said
    (tmp_path / "model/trainer_state.json").write_text("{}")
    os.utime(tmp_path / "model/model.safetensors")
    assert "this run added 0" in job("--max-num-seqs=2", "--no-enable-prefix-caching")[1]
    assert (tmp_path / "out").read_bytes() == whole


def test_weights_that_change_while_the_engine_starts_answer_no_row(job, tmp_path, monkeypatch):
    start = core.start_runner

    def start_during_an_upload(engine_config):
        edit_the_last_byte(tmp_path / "model/model.safetensors")
        return start(engine_config)

    monkeypatch.setattr(core, "start_runner", start_during_an_upload)
    (tmp_path / "in.jsonl").write_text(many_rows(4))
    status, said = job()
    assert status == 2 and "written to since it was opened" in said and len(lines(tmp_path / "out")) == 3


def test_results_of_format_1_resume_and_need_no_model_once_finished(job, tmp_path):
    as_format_1(output := tmp_path / "out")
    whole = output.read_bytes()
    (tmp_path / "model/config.json").rename(tmp_path / "away")
    assert "this run added 0" in job()[1] and output.read_bytes() == whole
    (tmp_path / "away").rename(tmp_path / "model/config.json")

    output.write_bytes(whole[:-50])
    assert "this run added 1" in job()[1]
    assert output.read_bytes().splitlines()[:2] == whole.splitlines()[:2]
    assert outcomes(output.read_bytes()) == outcomes(whole)
    edit_the_last_byte(tmp_path / "model/model.safetensors")
    assert "weights have changed" in job()[1]


def test_a_deleted_files_result_of_format_1_stays(batch, tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(CAT)
    batch(tmp_path, output := tmp_path / "out", *ASK)
    as_format_1(output)
    whole = output.read_bytes()
    (tmp_path / "a.png").unlink()
    assert batch(tmp_path, output, *ASK)[0] == 0 and output.read_bytes() == whole


def test_a_prompt_job_has_the_checkpoints_limit_unless_the_command_sets_one(batch, checkpoint_of, tmp_path):
    model = shutil.copytree(checkpoint_of("SmolVLM2"), tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 7}')
    (tmp_path / "cat.png").write_bytes(CAT)
    command = partial(batch, tmp_path / "cat.png", tmp_path / "out", f"--model={model}", "--prompt=Hi", "--ignore-eos")
    assert "added 1, with 7 tokens" in command()[1]
    assert "another job's: --max-tokens" in command("--max-tokens=512")[1]


def test_a_step_size_that_scales_images_down_is_a_setting(job):
    status, said = job("--disable-chunked-mm-input", "--max-num-batched-tokens=32")
    assert status == 2 and "--disable-chunked-mm-input" in said
