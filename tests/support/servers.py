"""tpu-mm serve in a real process, and the official client."""

import base64
import json
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.asking import flags
from tests.support.processes import PATIENCE, Host, descendants, free_port

FEW_OPTIONS = {"max_model_len": 2048, "max_num_batched_tokens": 16, "max_num_seqs": 16}
FEW_GRAPHS = flags(FEW_OPTIONS)
COMMAND = ("-m", "tpu_mm")
SCRIPTED = ("-m", "tests.support.command", "tests.support.scripted")
SPINNING_SCHEMA = {"type": "integer", "multipleOf": 2147483648}  # llguidance never finishes its first bitmask
FAULTY = ("-m", "tests.support.command", "tests.support.faulty")


def data_url(data, kind="application/octet-stream"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def part(modality, source):
    """`source` is a URL or a file's bytes."""
    return {"type": f"{modality}_url", f"{modality}_url": {"url": source if type(source) is str else data_url(source)}}


def says(*content):
    return [{"role": "user", "content": [{"type": "text", "text": x} if type(x) is str else x for x in content]}]


def until(done):
    deadline = time.monotonic() + PATIENCE
    while not (result := done()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, host, port, key=None, tls=None):
        """`tls` is the clients' SSLContext, for a server that speaks HTTPS."""
        self.host = host
        self.port = port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(verify=tls) if tls else None,
        )
        self.tls = tls
        self.http = urllib3.PoolManager(ssl_context=tls)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.statuses = []  # of /health, while it started

    def request(self, path, body=None, **headers):
        """A GET, or a POST of bytes or JSON."""
        options = {"headers": self.headers | headers, "retries": False, "timeout": PATIENCE}
        if body is None:
            return self.http.request("GET", self.url + path, **options)
        data = body if type(body) is bytes else json.dumps(body)
        return self.http.request("POST", self.url + path, body=data, **options)

    def ready(self):
        def healthy():
            assert self.host.process.poll() is None, self.host.err
            with suppress(urllib3.exceptions.HTTPError):  # if it has died, the next look says why
                self.statuses.append(self.request("/health").status)
            return self.statuses[-1:] == [200]

        until(healthy)
        self.model = self.client.models.list().data[0].id
        return self

    def chat(self, messages, extra=None, **options):
        options = {"model": self.model, "temperature": 0, "max_completion_tokens": 4} | options
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **options)

    def impression(self, *content):
        """What the model makes of a message, in full detail."""
        reply = self.chat(says(*content, "What is it?"), {"ignore_eos": True}, logprobs=True)
        return [reply.usage.prompt_tokens, *(each.logprob for each in reply.choices[0].logprobs.content)]

    def metrics(self):
        """Each series, summed over its labels."""
        found = {}
        for family in text_string_to_metric_families(self.request("/metrics").data.decode()):
            for sample in family.samples:
                found[sample.name] = found.get(sample.name, 0) + sample.value
        return found

    def processes(self, name):
        return [pid for pid, own_name in descendants(self.host.process.pid).items() if own_name == name]

    def assert_idle(self):
        until(lambda: not any(map(self.metrics().get, ("vllm:num_requests_running", "vllm:num_requests_waiting"))))
        metrics = self.metrics()
        assert (metrics["vllm:kv_cache_usage_perc"], metrics["tpu_mm:compiles_after_warmup_total"]) == (0, 0)
        assert "Traceback" not in self.host.err and "ERROR" not in self.host.err, self.host.err


@contextmanager
def serving(model, *words, key=None, tls=None, command=COMMAND, **variables):
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        host = Host([*command, "serve", model, f"--port={port}", *FEW_GRAPHS, *words], variables, Path(folder))
        try:
            yield Server(host, port, key, tls).ready()
        finally:
            host.process.kill()
            host.process.communicate()
