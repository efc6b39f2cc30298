"""Questions asked through the server, on loopback. It shares the bench's engine, since a TPU has room for one."""

import base64
import io
import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import urllib3

from tpu_mm.cli.reference import Question
from tpu_mm.config.options import Config
from tpu_mm.engine.core import LLMEngine
from tpu_mm.errors import UserError
from tpu_mm.server.app import open_for_requests
from tpu_mm.server.http_server import ServerState, bind, listen


class Server:
    def __init__(self, config: Config) -> None:
        self.key = secrets.token_hex()
        config = replace(config, host="127.0.0.1", port=0, api_key=(self.key,))
        bound, self._life = bind(config), ServerState(config)
        self.url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        self._events = listen(self._life, config, bound)

    def seconds(self, engine: LLMEngine, questions: Sequence[Question], tokens: int) -> float:
        """For all of them at once, streamed. Each photo goes as a JPEG."""
        chat = bool(engine.engine_config.preprocessor.chats.template)
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        bodies = [_body(each, chat) | options for each in questions]
        with self.serving(engine), urllib3.PoolManager(maxsize=len(bodies)) as client:
            with ThreadPoolExecutor(len(bodies)) as threads:
                start = time.perf_counter()
                list(threads.map(lambda body: self._post(client, body), bodies))
            return time.perf_counter() - start

    @contextmanager
    def serving(self, engine: LLMEngine) -> Iterator[None]:
        # FastAPI keeps its routes for ever, and must not keep the engine's memory with them.
        loop = open_for_requests(self._life, weakref.proxy(engine), self._events)

        def step() -> None:
            try:
                loop.run()
            except Exception as error:
                self._life.fail(error)

        (stepping := threading.Thread(target=step)).start()
        try:
            yield
        finally:
            loop.stop()
            stepping.join()
            self._life.serving = None

    def _post(self, client: urllib3.PoolManager, body: dict[str, Any]) -> None:
        url = f"{self.url}/{'chat/' * ('messages' in body)}completions"
        reply = client.request("POST", url, json=body, headers={"Authorization": f"Bearer {self.key}"})
        if reply.status != 200 or b'"length"' not in reply.data:
            raise UserError(f"a timed request to the server failed: {reply.data[-300:].decode(errors='replace')}")


def _body(question: Question, chat: bool) -> dict[str, Any]:
    text, media = question
    if not (chat or media):
        return {"prompt": text}
    parts: list[dict[str, Any]] = []
    for _, photo in media:
        photo.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=95)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}
