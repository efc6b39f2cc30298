"""A row may have any of the server's routes for JSON."""

import json

import numpy as np

from tests.support.asking import NOISE, photo
from tests.support.checkpoints.text import text_model
from tests.support.jobs import batch_words
from tests.support.media_files import image_file
from tests.support.servers import FEW_OPTIONS, data_url, part, says
from tpu_mm import LLM
from tpu_mm.cli.main import run

CAT = image_file(photo("cat", (60, 40)))
TEXTS = ["a cat", "a tax form", "Ünïcödé 猫"]


def write_rows(folder, rows):
    """`rows` has each id's url and body."""
    lines = [json.dumps({"custom_id": name, "url": url, "body": body}) for name, (url, body) in rows.items()]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return folder / "in.jsonl", folder / "out.jsonl"


def bodies(output):
    """Each id's body, or its error's message."""
    results = map(json.loads, output.read_text().splitlines())
    return {each["custom_id"]: (each["error"] or {}).get("message") or each["response"]["body"] for each in results}


def test_responses_and_messages_get_the_servers_bodies(batch, seer, tmp_path):
    def response(url, kind="image"):
        content = [{"type": f"input_{kind}", f"{kind}_url": url}]
        return {"input": [{"role": "user", "content": content}], "max_output_tokens": 4, **greedy}

    greedy = {"temperature": 0, "ignore_eos": True}
    (tmp_path / "cat.png").write_bytes(CAT)
    message = {"messages": says("Hi"), "max_tokens": 4, **greedy}
    source, output = write_rows(
        tmp_path,
        {
            "response": ("/v1/responses", response("cat.png")),
            "file": ("/v1/responses", response("cat.png", "file")),
            "message": ("/v1/messages", message | {"stream": True}),
            "sampled": ("/responses", {"input": "Hi", "max_output_tokens": 9, "ignore_eos": True}),
            "field": ("/v1/responses", {"input": "Hi", "max_output_tokens": -1}),
            "embedding": ("/v1/embeddings", {"input": "Hi"}),
            "unknown": ("/v1/moderations", {"input": "Hi"}),
        },
    )
    status, said = batch(source, output)
    found = bodies(output)
    assert status == 0 and "4 answered, 3 failed" in said
    served = seer.request("/v1/responses", response(data_url(CAT))).json()
    assert found["response"].keys() == served.keys()
    for name in ("response", "file"):
        assert found[name]["output"][0]["content"] == served["output"][0]["content"]
    assert found["message"]["content"] == seer.request("/v1/messages", message).json()["content"]
    assert "max_output_tokens" in found["field"] and "cannot serve /v1/embeddings" in found["embedding"]
    assert "the field url must be one of" in found["unknown"]

    assert "this run added 0" in batch(source, output)[1]
    batch(source, again := tmp_path / "again.jsonl")
    assert bodies(again)["sampled"]["output"][0]["content"] == found["sampled"]["output"][0]["content"]


def test_an_embedding_job(batch, tmp_path):
    (tmp_path / "cat.png").write_bytes(CAT)
    source, output = write_rows(
        tmp_path,
        {
            "texts": ("/v1/embeddings", {"input": TEXTS}),
            "scores": ("/v1/score", {"queries": TEXTS[0], "documents": TEXTS}),
            "file": ("/v1/embeddings", {"messages": says(part("image", "cat.png"))}),
            "inline": ("/v1/embeddings", {"messages": says(part("image", CAT))}),
            "chat": ("/v1/chat/completions", {"messages": says("Hi")}),
        },
    )
    assert batch(source, output, "--convert=embed")[0] == 0
    found = bodies(output)
    embeddings = np.array([entry["embedding"] for entry in found["texts"]["data"]])
    scores = [entry["score"] for entry in found["scores"]["data"]]
    np.testing.assert_allclose(scores, embeddings @ embeddings[0], atol=NOISE)
    assert found["file"]["data"] == found["inline"]["data"] and "cannot serve" in found["chat"]
    status, said = batch(tmp_path / "*.png", tmp_path / "folder.jsonl", "--convert=embed", "--prompt=What?")
    assert status == 2 and "answers no folder" in said


def test_a_classifier_with_one_label_labels_and_reranks(scripted, tmp_path):
    (model := tmp_path / "model").mkdir()
    text_model("Qwen3", model, classifier=True, id2label={0: "relevant"})
    source, output = write_rows(
        tmp_path,
        {
            "labels": ("/classify", {"input": TEXTS}),
            "order": ("/rerank", {"query": "pets", "documents": TEXTS}),
            "picture": ("/rerank", {"query": "pets", "documents": [{"content": [part("image", CAT)]}]}),
        },
    )
    assert run(batch_words(model, source, output)) == 0
    found, llm = bodies(output), LLM(model, **FEW_OPTIONS)
    labels = found["labels"]["data"]
    assert [(entry["label"], entry["num_classes"]) for entry in labels] == [("relevant", 1)] * 3
    np.testing.assert_allclose([each["probs"] for each in labels], [each.outputs.probs for each in llm.classify(TEXTS)])
    scores = np.array([each.outputs.score for each in llm.score("pets", TEXTS)])
    results = found["order"]["results"]
    assert [each["index"] for each in results] == list(np.argsort(-scores))
    np.testing.assert_allclose([each["relevance_score"] for each in results], np.sort(scores)[::-1])
    assert "only pairs of strings" in found["picture"]
