"""Checkpoints that do not run, from a hub on loopback that notes what was downloaded."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tpu_mm import LLM

COMMIT = "a" * 40
OWN_CODE = {"auto_map": {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        name = self.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": each, "size": len(files[each]), "oid": each} for each in files])
        elif "/api/" in self.path:
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]})
        else:
            body = files[name]
            self.server.asked.add(name)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        server.asked = set()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("MiniCPMV", OWN_CODE, "MiniCPMV, which runs only with code of its own.*; use openbmb/MiniCPM-V-4.6"),
        ("InternVLChatModel", OWN_CODE, "use its -hf twin, such as OpenGVLab/InternVL3-1B-hf"),
        ("ChatGLMModel", OWN_CODE, "use zai-org/GLM-4.1V-9B-Thinking"),
        ("MolmoForCausalLM", OWN_CODE, "use allenai/Molmo2-4B"),
        ("MixtralForCausalLM", {"num_local_experts": 8}, "mixture of experts that .* use mistralai/Mistral-7B"),
        ("KimiVLForConditionalGeneration", {"text_config": {"n_routed_experts": 64}}, "experts .* docs/models.md"),
        (
            "InternVLForConditionalGeneration",
            {"model_type": "internvl", "text_config": {"model_type": "gpt_oss"}},
            "the decoder gpt_oss is not supported",
        ),
        ("Qwen2VLForConditionalGeneration", {"quantization_config": {"bits": 4}}, "is quantised .* named Model-7B$"),
        ("Phi3VForCausalLM", OWN_CODE, "Phi3VForCausalLM, which is not supported, and tpu-mm never runs"),
        ("LlamaForCausalLM", OWN_CODE | {"model_type": "novel"}, "cannot read config.json"),
        ("Blip2ForConditionalGeneration", {"model_type": "blip-2", "text_config": {"model_type": "t5"}}, "blip2-opt"),
        ("LlavaForConditionalGeneration", {"model_type": "llava", "text_config": {"model_type": "phi3"}}, "phi3"),
    ],
)
def test_it_is_refused_before_its_weights_or_its_code_download(architecture, fields, message, hub, tmp_path):
    config = json.dumps({"architectures": [architecture], **fields})
    hub.files = {"config.json": config, "model.safetensors": "weights", "modeling.py": "raise SystemExit"}
    with pytest.raises(ValueError, match=message):
        LLM("some/Model-7B-GPTQ-Int4", download_dir=tmp_path, trust_remote_code=True)
    assert hub.asked == {"config.json"}
