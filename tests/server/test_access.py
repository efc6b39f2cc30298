"""Who may use the server, and what one client can learn of another."""

import pytest

from tests.support.asking import film, photo
from tests.support.media_files import image_file, video_file
from tests.support.servers import SCRIPTED, Server, part, says, serving

BODY = {"prompt": "Hi", "max_tokens": 1}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # curl -d
        ({"Host": "localhost:9000"}, 200),  # through a tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Origin": "https://example.com", "Content-Type": "text/plain"}, 403),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Content-Type": "Text/Plain;charset=UTF-8"}, 415),
        ({"Host": "example.com:8000", "Origin": "http://example.com:8000"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Host": "[::1"}, 403),
    ],
)
def test_with_no_key_a_program_is_answered_and_a_web_page_is_not(headers, status, hearer):
    assert hearer.request("/v1/completions", BODY, **headers).status == status
    assert hearer.request("/v1/models", **headers).status == status
    assert hearer.request("/health", **headers).status == 200


def test_a_key_is_enough_behind_any_proxy(seer):
    assert seer.request("/v1/completions", BODY, Host="example.com", Origin="https://example.org").status == 200


@pytest.mark.slow
def test_a_server_on_every_address_takes_any_name_but_no_web_page(checkpoint_of):
    with serving(checkpoint_of("Llama"), "--host=0.0.0.0", command=SCRIPTED) as server:
        assert server.request("/v1/completions", BODY, Host="tpu-vm").status == 200
        assert server.request("/v1/completions", BODY, Host="example.com", Origin="http://example.com").status == 403


def test_each_key_has_its_own_prefix_and_media_caches(seer):
    other = Server(seer.host, seer.port, "open,sesame").ready()
    image = part("image", image_file(photo("astronaut", (47, 41))))
    video = part("video", video_file(film("astronaut", 2, (48, 48))[0], 1))
    caches = "vllm:prefix_cache_hits_total", "vllm:mm_cache_hits_total", "tpu_mm:encoder_cache_hits_total"

    def ask(client, *content):
        before = seer.metrics()
        reply = client.chat(says(*content))
        hits = [seer.metrics()[name] - before[name] for name in caches]
        assert reply.usage.prompt_tokens_details.cached_tokens == hits[0]
        return reply.choices[0].message.content, hits

    for content in (["Each key keeps a secret that is longer than a page."], [image, video, "A secret."]):
        answer, hits = ask(seer, *content)
        assert hits == [0, 0, 0]
        assert ask(other, *content) == (answer, [0, 0, 0])
        assert ask(seer, *content)[1] == ask(other, *content)[1] != [0, 0, 0]

    unseen = says(part("image", image_file(photo("astronaut", (43, 41)))))
    before = seer.metrics()["vllm:mm_cache_hits_total"]
    assert {client.request("/tokenize", {"messages": unseen}).status for client in (seer, other)} == {200}
    assert seer.metrics()["vllm:mm_cache_hits_total"] == before
