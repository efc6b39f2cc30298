"""Labels and embeddings from a server with real graphs, against transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.asking import NOISE
from tests.support.servers import serving

TEXTS = ["Hi", "What is the weather like there at this time of the year, in the hills?", "Ünïcödé 猫"]


def run_transformers(model_class, folder):
    model, tokenizer = (
        model_class.from_pretrained(folder, dtype=torch.float32),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    with torch.no_grad():
        return [model(torch.tensor([tokenizer.encode(text)])) for text in TEXTS]


@pytest.mark.slow
def test_labels(checkpoint_of):
    folder = checkpoint_of("Qwen3-classifier")
    with serving(folder, "--max-num-seqs=2") as server:
        entries = server.request("/classify", {"input": TEXTS}).json()["data"]
        assert "one label" in server.request("/score", {}).json()["error"]["message"]
        server.assert_idle()
    logits = torch.cat([output.logits for output in run_transformers(hf.AutoModelForSequenceClassification, folder)])
    np.testing.assert_allclose([entry["probs"] for entry in entries], logits.softmax(-1), atol=NOISE, rtol=0)
    assert [entry["label"] for entry in entries] == [f"LABEL_{index}" for index in logits.argmax(-1).tolist()]


@pytest.mark.exhaustive
def test_embeddings(checkpoint_of):
    folder = checkpoint_of("Qwen3")
    with serving(folder, "--max-num-seqs=2", "--runner=pooling") as server:
        entries = server.client.embeddings.create(model=server.model, input=TEXTS).data
        server.assert_idle()
    hidden = torch.cat([output.last_hidden_state[:, -1] for output in run_transformers(hf.AutoModel, folder)])
    expected = torch.nn.functional.normalize(hidden)
    np.testing.assert_allclose([entry.embedding for entry in entries], expected, atol=NOISE, rtol=0)
