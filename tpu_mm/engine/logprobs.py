"""Turns rows of the sampler's table into vLLM's dicts of logprobs."""

from collections.abc import Callable

from tpu_mm.outputs import Logprob, PromptLogprobs
from tpu_mm.scheduling.output import ReadOutput, SamplerOutput


def read_logprobs(sampled: SamplerOutput, row: int, *, token_id: int, num_top: int | None) -> dict[int, Logprob]:
    """The row's own token first, then the likeliest ones. They have no text yet."""
    logprobs = {token_id: Logprob(float(sampled.logprob[row]), int(sampled.rank[row]), None)}
    top_token_ids = sampled.top_tokens[row, :num_top].tolist()
    top_logprobs = sampled.top_logprobs[row, :num_top].tolist()
    for rank, (top_token_id, logprob) in enumerate(zip(top_token_ids, top_logprobs), 1):
        logprobs[top_token_id] = Logprob(logprob, rank, None)
    return logprobs


def fill_in_prompt_logprobs(
    prompt_logprobs: PromptLogprobs, read: ReadOutput, *, num_top: int | None, decode_token: Callable[[int], str] | None
) -> None:
    """A position's hidden state gives the logprobs of the token after it."""
    assert isinstance(read.output, SamplerOutput)
    for row, (position, token_id) in enumerate(zip(read.positions.tolist(), read.output.token.tolist())):
        logprobs = read_logprobs(read.output, row, token_id=token_id, num_top=num_top)
        if decode_token:
            for reported_id, logprob in logprobs.items():
                logprob.decoded_token = decode_token(reported_id)
        prompt_logprobs[position + 1] = logprobs
