"""A server that embeds and scores. To spare a second start, it is also the one with TLS, CORS and a root path."""

import base64
import socket
import ssl
import subprocess

import jsonschema
import numpy as np
import openai
import pytest
import urllib3
from langchain_openai import OpenAIEmbeddings

import tpu_mm
from tests.support.asking import NOISE, photo
from tests.support.media_files import image_file
from tests.support.servers import FEW_OPTIONS, SCRIPTED, part, says, serving
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.errors import OptionError
from tpu_mm.server.listening import listen
from tpu_mm.server.state import ServerState

TEXTS = ["a cat", "What is the weather like in the hills at this time of the year?", "Ünïcödé 猫"]
CAT, ASTRONAUT = (part("image", image_file(photo(name, (60, 40)))) for name in ("cat", "astronaut"))
SITE = "https://app.example.com"


@pytest.fixture(scope="module")
def tls_files(tmp_path_factory):
    """One self-signed certificate is the server's, the client's and their authority's."""
    folder = tmp_path_factory.mktemp("tls")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1",
        "pkey -in key.pem -aes256 -passout pass:secret -out locked.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def embedder(checkpoint_of, tls_files):
    certificate, key = tls_files / "cert.pem", tls_files / "key.pem"
    tls = ssl.create_default_context(cafile=certificate)
    tls.load_cert_chain(certificate, key)
    words = [f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}", f"--ssl-ca-certs={certificate}"]
    words += ["--ssl-cert-reqs=2", "--convert=embed", "--root-path=/llm", f'--allowed-origins=["{SITE}"]']
    with serving(checkpoint_of("SmolVLM2"), *words, tls=tls, command=SCRIPTED) as server:
        yield server
        server.assert_idle()


def post(server, route, **body):
    reply = server.request(route, body)
    assert reply.status == 200, reply.data
    return reply.json()


def embed(server, **body):
    return np.array([entry["embedding"] for entry in post(server, "/v1/embeddings", **body)["data"]])


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=NOISE, rtol=0)


def test_embeddings_are_those_of_llm_embed(embedder, checkpoint_of, scripted):
    outputs = LLM(checkpoint_of("SmolVLM2"), convert="embed", **FEW_OPTIONS).embed(TEXTS)
    expected = np.array([output.outputs.embedding for output in outputs])
    token_ids = [output.prompt_token_ids for output in outputs]
    reply = embedder.client.embeddings.create(model=embedder.model, input=TEXTS)  # the client asks for base64
    assert [entry.index for entry in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, token_ids))
    assert_close([entry.embedding for entry in reply.data], expected)
    assert_close(embed(embedder, input=token_ids), expected)
    assert_close(embed(embedder, input=token_ids[1]), expected[1:2])
    assert_close(embed(embedder, input=TEXTS[2]), expected[2:])


def test_an_embeddings_options(embedder):
    (whole,) = embed(embedder, input=TEXTS[1])
    assert_close(embed(embedder, input=TEXTS[1], dimensions=8), [whole[:8] / np.linalg.norm(whole[:8])])
    (raw,) = embed(embedder, input=TEXTS[1], use_activation=False)
    assert np.linalg.norm(raw) > 2
    assert_close(raw / np.linalg.norm(raw), whole)
    (packed,) = embed(embedder, input=TEXTS[1], encoding_format="base64", embed_dtype="float16", endianness="big")
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), ">f2"), whole, atol=1e-3)
    token_ids = list(range(40, 60))
    assert_close(embed(embedder, input=token_ids, truncate_prompt_tokens=5), embed(embedder, input=token_ids[:5]))


def test_a_chat_with_media_is_embedded(embedder):
    chat = says("Hi")
    token_ids = post(embedder, "/tokenize", messages=chat, add_generation_prompt=False)["tokens"]
    assert_close(embed(embedder, messages=chat), embed(embedder, input=token_ids))
    cat, astronaut = (embed(embedder, messages=says(image, "Hi")) for image in (CAT, ASTRONAUT))
    assert np.abs(cat - astronaut).max() > 0.01


def test_a_salt_keeps_the_cache_apart(embedder):
    def hits(**salt):
        before = embedder.metrics()["vllm:prefix_cache_hits_total"]
        embed(embedder, input="A secret that is longer than a page or two of tokens.", **salt)
        return embedder.metrics()["vllm:prefix_cache_hits_total"] - before

    assert [hits(), hits(cache_salt="a"), hits(cache_salt="b")] == [0, 0, 0]
    assert hits(cache_salt="a") > 0


def test_langchain_embeds(embedder):
    options = {"model": embedder.model, "api_key": "none", "check_embedding_ctx_length": False}
    http_client = openai.DefaultHttpxClient(verify=embedder.tls)
    model = OpenAIEmbeddings(**options, base_url=f"{embedder.url}/llm/v1", http_client=http_client)
    assert_close(model.embed_documents(TEXTS), embed(embedder, input=TEXTS))


def test_a_score_is_a_cosine_and_reranking_orders_by_it(embedder):
    embeddings = embed(embedder, input=TEXTS)
    cosines = embeddings @ embeddings[2]
    for route, body in [
        ("/score", {"queries": TEXTS[2], "documents": TEXTS}),
        ("/v1/score", {"text_1": TEXTS, "text_2": [TEXTS[2]] * 3, "encoding_format": "float"}),
    ]:
        assert_close([entry["score"] for entry in post(embedder, route, **body)["data"]], cosines)
    best = np.argsort(-cosines)[:2]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = post(embedder, route, query=TEXTS[2], documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=2)["results"]
        assert [(each["index"], each["document"]["text"]) for each in results] == [(i, TEXTS[i]) for i in best]
        assert_close([each["relevance_score"] for each in results], cosines[best])


def test_pictures_are_reranked(embedder):
    documents = ["a cat", {"content": [ASTRONAUT]}, {"content": [CAT]}]
    reply = post(embedder, "/rerank", query={"content": [CAT]}, documents=documents, return_documents=False)
    best, second, _ = reply["results"]
    assert best == {"index": 2, "relevance_score": pytest.approx(1)} and second["relevance_score"] < 0.999
    documents.append({"content": [part("image", b"no image")]})
    reply = embedder.request("/rerank", {"query": "a cat", "documents": documents})
    assert reply.status == 400 and "documents[3]: cannot read image 1" in reply.json()["error"]["message"]
    embedder.assert_idle()


BAD_FIELDS = [
    ("/v1/embeddings", "input", {}),
    ("/v1/embeddings", "input", {"input": []}),
    ("/v1/embeddings", "input", {"input": ["a", ""]}),
    ("/v1/embeddings", "input", {"input": [1.5]}),
    ("/v1/embeddings", "input", {"input": ["a"] * 2049}),
    ("/v1/embeddings", "messages", {"input": "a", "messages": says("a")}),
    ("/v1/embeddings", "dimensions", {"input": "a", "dimensions": 0}),
    ("/v1/embeddings", "dimensions", {"input": "a", "dimensions": 9999}),
    ("/v1/embeddings", "encoding_format", {"input": "a", "encoding_format": "hex"}),
    ("/v1/embeddings", "embed_dtype", {"input": "a", "embed_dtype": "fp8"}),
    ("/v1/embeddings", "truncate_prompt_tokens", {"input": "a", "truncate_prompt_tokens": 9999}),
    ("/v1/embeddings", "truncation_side", {"input": "a", "truncation_side": "up"}),
    ("/v1/embeddings", "priority", {"input": "a", "priority": "high"}),
    ("/v1/embeddings", "temperature", {"input": "a", "temperature": 1}),
    ("/score", "documents", {"queries": "a"}),
    ("/score", "queries", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}),
    ("/score", "text_2", {"queries": "a", "documents": "b", "text_2": "c"}),
    ("/rerank", "query", {"query": ["a"], "documents": ["b"]}),
    ("/rerank", "documents", {"query": "a", "documents": []}),
    ("/rerank", "documents[1]", {"query": "a", "documents": ["b", 2]}),
    ("/rerank", "documents[0].text", {"query": "a", "documents": [{"text": 2}]}),
    ("/rerank", "documents[1]", {"query": "a", "documents": ["b", "c" * 3000]}),
    ("/score", "text_1", {"text_1": "a", "documents": "b"}),
    ("/rerank", "top_n", {"query": "a", "documents": ["b"], "top_n": -1}),
]


@pytest.mark.parametrize(("route", "name", "body"), BAD_FIELDS, ids=[name for _, name, _ in BAD_FIELDS])
def test_a_bad_field_is_a_400_that_names_it(route, name, body, embedder):
    reply = embedder.request(route, body)
    assert reply.status == 400
    assert reply.json()["error"]["param"] == name and name in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": ["a", "b" * 3000]}, "--max-model-len"),
        ({"input": [10**6]}, "token"),
        ({"input": "\ud800"}, "Unicode"),
        ({"messages": says(part("image", b"no image"))}, "image 1"),
    ],
)
def test_a_bad_input_is_a_400_with_its_cause(body, cause, embedder):
    reply = embedder.request("/v1/embeddings", body)
    assert reply.status == 400 and cause in reply.json()["error"]["message"]


def test_a_route_that_the_model_cannot_serve_says_so(embedder, seer):
    writing = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    pooling = ["/v1/embeddings", "/score", "/rerank"]
    for server, served, others in [(embedder, pooling, writing), (seer, writing, pooling)]:
        assert server.client.models.list().data[0].routes == served
        for route in [*others, "/classify"]:
            reply = server.request(route, {})
            message = reply.json()["error"]["message"]
            assert reply.status == 400 and f"cannot serve {route}: " in message and message.endswith(", ".join(served))
    with pytest.raises(openai.BadRequestError, match="not a speech model"):
        embedder.client.audio.transcriptions.create(model=embedder.model, file=b"RIFF")


def test_the_version_and_openapi_describe_this_server(embedder, seer):
    assert embedder.request("/version").json() == {"version": tpu_mm.__version__}
    ours, seers = (server.request("/openapi.json").json() for server in (embedder, seer))
    assert ours["servers"] == [{"url": "/llm"}] and "security" not in ours and seers["security"]
    assert "/v1/responses" not in ours["paths"] and "/v1/embeddings" not in seers["paths"]
    for document, route, good, bad in [
        (ours, "/v1/embeddings", {"input": ["a"]}, {"input": {}}),
        (ours, "/rerank", {"query": "a", "documents": ["b"]}, {"query": "a"}),
        (seers, "/v1/chat/completions", {"messages": says("Hi"), "top_p": 1}, {"messages": [], "top_p": "1"}),
        (seers, "/v1/responses", {"input": "Hi"}, {"input": "Hi", "text": {"format": {}}}),
        (seers, "/v1/messages", {"messages": says("Hi"), "max_tokens": 1}, {"messages": says("Hi")}),
        (seers, "/tokenize", {"prompt": "Hi"}, {}),
    ]:
        schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        assert validator.is_valid(good) and not validator.is_valid(bad), route


def test_a_root_path_may_be_there_or_not(embedder):
    assert (
        post(embedder, "/llm/v1/embeddings", input="a")["data"] == post(embedder, "/v1/embeddings", input="a")["data"]
    )
    assert {embedder.request(path).status for path in ("/llm/health", "/health", "/llm/", "/llm/page/app.js")} == {200}
    assert embedder.request("/llm").headers["Location"] == "/llm/"
    assert embedder.request("/llmx/health").status == 404
    assert embedder.request("/llm/v1/messages", {}).json()["type"] == "error"


def test_only_an_allowed_origin_gets_cors(embedder, seer):
    def preflight(server, origin):
        headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = server.http.request("OPTIONS", f"{server.url}/v1/embeddings", headers=headers | {"Origin": origin})
        return reply.status, reply.headers.get("Access-Control-Allow-Origin")

    assert preflight(embedder, SITE) == (200, SITE)
    assert preflight(embedder, "https://example.org") == (400, None)
    assert preflight(seer, SITE) == (401, None)
    for origin, body, status, allowed in [
        (SITE, {"input": "a"}, 200, SITE),
        (SITE, {}, 400, SITE),
        (embedder.url, {"input": "a"}, 200, None),  # its own page
        ("https://example.org", {"input": "a"}, 403, None),
    ]:
        reply = embedder.request("/v1/embeddings", body, Origin=origin)
        assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (status, allowed)


def test_tls_takes_only_a_client_with_a_certificate(embedder, tls_files):
    assert f"serving on {embedder.url}" in embedder.host.err
    anonymous = urllib3.PoolManager(ca_certs=str(tls_files / "cert.pem"), retries=False)
    for url in (embedder.url, embedder.url.replace("https", "http")):
        with pytest.raises(urllib3.exceptions.HTTPError):
            anonymous.request("GET", f"{url}/health")
    assert embedder.request("/health").status == 200


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ssl_keyfile": "none.pem"}, "cannot read --ssl-keyfile .*none.pem: No such file"),
        ({}, "cannot use --ssl-certfile: .* own private key"),
        ({"ssl_keyfile": "locked.pem"}, "no password"),
        ({"ssl_keyfile": "key.pem", "ssl_ca_certs": "key.pem"}, "--ssl-ca-certs"),
        ({"ssl_keyfile": "key.pem", "ssl_ciphers": "ROT13"}, "--ssl-ciphers ROT13"),
    ],
)
def test_a_bad_tls_option_is_named(options, cause, tls_files, monkeypatch):
    monkeypatch.chdir(tls_files)
    config = load_config({"ssl_certfile": "cert.pem", **options})
    with socket.create_server(("127.0.0.1", 0)) as bound, pytest.raises(OptionError, match=cause):
        listen(ServerState(config), config, bound)
