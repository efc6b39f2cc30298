"""What does not hold up the step loop, and does not change an answer by being late."""

import sys
import threading
from dataclasses import replace

import numpy as np

from tests.engine.test_structured_outputs import PATTERN, formed
from tests.support.asking import assert_same, greedy, limited
from tpu_mm.engine.input_processor import process_inputs
from tpu_mm.engine.messages import EngineCoreOutputs
from tpu_mm.engine.output_processor import OutputProcessor
from tpu_mm.engine.structured_output import GrammarGroup
from tpu_mm.process import quick_switches
from tpu_mm.scheduling.output import SamplerOutput, StepTokens


def test_steps_go_on_without_the_output_processor_and_its_outputs_are_the_same(llm_of):
    llm = llm_of("Llama")
    engine, letters = llm._engine, llm.get_tokenizer().convert_tokens_to_ids(list("abcdefgh"))
    usual = greedy(30, temperature=1, seed=0, allowed_token_ids=letters)
    stop = llm.generate("Hi", usual)[0].outputs[0].text[15:18]
    params = [usual, replace(usual, stop=stop), replace(usual, stop=stop, include_stop_str_in_output=True)]

    def answers(step):
        llm.reset_prefix_cache()
        outputs = [engine.add_request(process_inputs(engine.engine_config, "Hi", each)) for each in params]
        while engine.core.has_unfinished_requests:
            step()
        return outputs

    in_turn, late = answers(engine.step), answers(engine.step_core)
    assert not any(output.outputs[0].token_ids for output in late)
    engine.output_processor.process_outputs()
    assert_same(late, in_turn)
    for ours, expected in zip(late, in_turn):
        plain = (replace(x.outputs[0], logprobs=None, cumulative_logprob=None) for x in (ours, expected))
        assert ours.finished and next(plain) == next(plain)
    assert [output.outputs[0].finish_reason for output in late] == ["length", "stop", "stop"]
    assert len(late[1].outputs[0].token_ids) < 30 and not engine.output_processor.request_states


def test_a_late_bitmask_holds_up_only_its_own_answer_whose_tokens_still_run_once(llm_of, monkeypatch):
    llm = llm_of("Llama")
    engine, params = llm._engine, [greedy(30), replace(formed(regex=PATTERN), repetition_penalty=1.5)]
    expected, go, advance = llm.generate(["Hi"] * 2, params), threading.Event(), GrammarGroup._advance
    monkeypatch.setattr(GrammarGroup, "_advance", lambda *args: go.wait(60) and advance(*args))
    with limited(llm) as steps:
        free, late = outputs = [engine.add_request(process_inputs(engine.engine_config, "Hi", one)) for one in params]
        while not free.finished:
            engine.step()
        assert len(late.outputs[0].token_ids) == 1
        go.set()
        while engine.has_unfinished_requests:
            engine.step()
    assert_same(outputs, expected)
    slot = steps[0].new_requests[1].slot
    num_run = sum(count for step in steps for own, count in zip(step.slots, step.num_scheduled_tokens) if own == slot)
    assert num_run <= len(late.prompt_token_ids) + len(late.outputs[0].token_ids)
    assert any(step.resumed_slots == [slot] for step in steps)


def test_several_tokens_in_a_step_reach_the_output_with_their_logprobs(llm_of):
    engine = llm_of("Llama")._engine
    processor, letters = OutputProcessor(engine.engine_config.checkpoint), [70, 71, 72]
    output = processor.add_request(
        process_inputs(engine.engine_config, "Hi", greedy(3, logprobs=0)), "r", streamed=True
    )
    rows = SamplerOutput(np.array(letters), np.array([-1.0, -2, -4]), np.ones(3), np.zeros((3, 0)), np.zeros((3, 0)))
    tokens = StepTokens(["r.0"] * 3, letters, {"r.0": "length"})
    processor.backlog.append(EngineCoreOutputs(tokens=tokens, model_output=rows))
    processor.process_outputs()
    (answer,) = output.outputs
    assert (answer.token_ids, answer.cumulative_logprob, output.finished) == (letters, -7, True)
    assert answer.text == engine.engine_config.checkpoint.tokenizer.decode(letters)


def test_a_graph_is_passed_only_the_weights_that_it_reads(llm_of):
    executables = llm_of("Llava")._engine.core.executor.executables
    taken = {name: executables[name].args[0] for name in ("sample-1", "logprobs", "decode-1")}
    assert len(taken["sample-1"]) == len(taken["logprobs"]) == 1
    assert all(name.startswith("decoder.") for name in taken["decode-1"])


def test_a_turn_that_is_out_of_time_leaves_the_other_steps_for_the_next(llm_of):
    engine = llm_of("Llama")._engine
    output = engine.add_request(process_inputs(engine.engine_config, "Hi", greedy(9)))
    while engine.core.has_unfinished_requests:
        engine.step_core()
    steps = len(engine.output_processor.backlog)
    engine.output_processor.process_outputs(max_seconds=0)
    assert len(engine.output_processor.backlog) == steps - 1
    engine.output_processor.process_outputs()
    assert output.finished and len(output.outputs[0].token_ids) == 9


def test_overlapping_calls_restore_the_switch_interval():
    usual, first, second = sys.getswitchinterval(), quick_switches(), quick_switches()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert sys.getswitchinterval() < 1e-3
    second.__exit__(None, None, None)
    assert sys.getswitchinterval() == usual
