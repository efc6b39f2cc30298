"""Questions asked through the server, on loopback. It shares the bench's engine, since a TPU has room for one."""

import base64
import io
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import urllib3

from tpu_mm.cli.reference import Question
from tpu_mm.config.options import Config
from tpu_mm.engine.async_llm import AsyncLLM
from tpu_mm.engine.core_client import ThreadClient
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.errors import UserError
from tpu_mm.server.app import open_for_requests
from tpu_mm.server.listening import bind, listen
from tpu_mm.server.state import ServerState


class Server:
    def __init__(self, config: Config) -> None:
        self.key = secrets.token_hex()
        config = replace(
            config, host="127.0.0.1", port=0, api_key=(self.key,), enable_log_requests=False, disable_log_stats=True
        )
        config = replace(config, ssl_certfile=None, ssl_keyfile=None, ssl_ca_certs=None, ssl_cert_reqs=0)
        bound = bind(config)
        port = bound.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        self._state = ServerState(config)
        listen(self._state, config, bound)

    def seconds(self, engine: LLMEngine, questions: Sequence[Question], tokens: int) -> float:
        """The time to stream the answers to all the questions at once."""
        has_template = bool(engine.engine_config.preprocessor.chats.template)
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        bodies = [_request_body(question, has_template) | options for question in questions]
        with self.serving(engine), urllib3.PoolManager(maxsize=len(bodies)) as client:
            with ThreadPoolExecutor(len(bodies)) as threads:
                start = time.perf_counter()
                list(threads.map(lambda body: self._post(client, body), bodies))
            return time.perf_counter() - start

    @contextmanager
    def serving(self, engine: LLMEngine) -> Iterator[None]:
        engine_config = engine.engine_config
        with ThreadClient(lambda: engine_config, engine.core) as core:
            open_for_requests(self._state, AsyncLLM(core))
            try:
                yield
            finally:
                self._state.app = None

    def _post(self, client: urllib3.PoolManager, body: dict[str, Any]) -> None:
        route = "chat/completions" if "messages" in body else "completions"
        headers = {"Authorization": f"Bearer {self.key}"}
        response = client.request("POST", f"{self.url}/{route}", json=body, headers=headers)
        if response.status != 200 or b'"length"' not in response.data:
            raise UserError(f"a timed request to the server failed: {response.data[-300:].decode(errors='replace')}")


def _request_body(question: Question, has_template: bool) -> dict[str, Any]:
    """Each photo goes as a JPEG."""
    text, media = question
    if not (has_template or media):
        return {"prompt": text}
    parts: list[dict[str, Any]] = []
    for _, photo in media:
        jpeg = io.BytesIO()
        photo.convert("RGB").save(jpeg, "JPEG", quality=95)
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    parts.append({"type": "text", "text": text})
    return {"messages": [{"role": "user", "content": parts}]}
