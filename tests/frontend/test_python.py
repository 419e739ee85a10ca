"""The Python API, as programs use it: with asyncio, pydantic, batches and forks."""

import asyncio
import os
import subprocess
import sys
import weakref
from typing import Literal

import pydantic
import pytest

import unmask
from tests.support import tiny
from tests.support.operating import Gate, eventually
from unmask.model import Model

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}

FORKING = """
import os, sys, unmask
model = unmask.load(sys.argv[1], backend="native", threads=2)
text = model.chat("Hi", temperature=0, max_tokens=4).text
if os.fork() == 0:
    try:
        model.chat("Hi")
    except unmask.UnmaskError as error:
        print(error)
    model.close()
    model = unmask.load(sys.argv[1], backend="native", threads=2)
    sys.exit(model.chat("Hi", temperature=0, max_tokens=4).text != text)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def model(open_runtime):
    return Model(open_runtime(threads=1))


def test_a_chat_is_streamed_to_a_thread_or_to_tasks(model):
    async def text_of(question):
        return "".join([chunk.text async for chunk in model.stream_chat(question, **GREEDY)])

    async def both():
        return await asyncio.gather(text_of("One?"), text_of("Two?"))

    expected = [model.chat(question, **GREEDY).text for question in ("One?", "Two?")]
    assert asyncio.run(both()) == expected
    assert "".join(chunk.text for chunk in model.stream_chat("One?", **GREEDY)) == expected[0] != expected[1]


def test_a_task_that_waits_blocks_no_other_and_can_be_cancelled(open_runtime):
    runtime = open_runtime(threads=1)
    gate = Gate(runtime)

    async def impatient():
        with Model(runtime).stream_chat("?") as stream:
            async with asyncio.timeout(0.05):
                await anext(stream)

    with pytest.raises(TimeoutError):
        asyncio.run(impatient())
    assert eventually(lambda: gate.jobs[0].cancelled)
    gate.open()


def test_a_pydantic_class_is_a_format(model):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "green"]

    reply = model.chat("?", response_format=Light, n=2)
    for own in (reply, *reply.others):
        assert own.parsed == Light.model_validate_json(own.text)
    assert model.chat("?", max_tokens=1).parsed is None
    with pytest.raises(unmask.UnmaskError, match="cut short"):
        _ = model.chat("?", response_format=Light, max_tokens=3).parsed


def test_each_call_has_a_twin_to_await(model):
    questions = {"a": {"type": "noul"}}
    change = ("a = 1\nb = 2\n", "a = 1\nb = 3\n")

    async def together():
        replies = await asyncio.gather(
            model.achat("One?", **GREEDY), model.acomplete("One", **GREEDY), model.aapply(*change)
        )
        batch = await model.acomplete(["One", "Two"], **GREEDY)
        async with model.stream_apply(*change) as stream:
            streamed = "".join([chunk.text async for chunk in stream])
        return [
            *(reply.text for reply in (*replies, *batch)),
            streamed,
            (await model.adecide("?", questions)).decisions,
        ]

    one, two = (reply.text for reply in model.complete(["One", "Two"], **GREEDY))
    decided = model.decide("?", questions).decisions
    assert asyncio.run(together()) == [model.chat("One?", **GREEDY).text, one, change[1], one, two, change[1], decided]
    with pytest.raises(unmask.RequestError, match="no such setting"):
        asyncio.run(model.achat("?", colour="red"))


def test_cancelling_an_awaited_call_cancels_its_request(open_runtime):
    runtime = open_runtime(threads=1)
    gate = Gate(runtime)

    async def impatient():
        call = asyncio.create_task(Model(runtime).achat("?"))
        await asyncio.to_thread(eventually, lambda: gate.jobs)
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(impatient())
    assert eventually(lambda: gate.jobs[0].cancelled)
    gate.open()


def test_a_list_of_prompts_gives_a_list_of_replies(model):
    prompts = ["One", "Two", [5, 6, 7]]
    alone = [model.complete(prompt, **GREEDY).token_ids for prompt in prompts]
    assert [reply.token_ids for reply in model.complete(prompts, **GREEDY)] == alone


def test_a_draft_model_reads_a_chat_in_its_own_template(model_folder, model_copy, open_runtime):
    tiny.edit_json(model_copy / "tokenizer_config.json", chat_template="Q: {{ messages[-1].content }} A:")
    runtime = open_runtime(model_folder, draft_model=model_copy, threads=1)
    gate = Gate(runtime)
    gate.open()
    Model(runtime).chat("Why?", **GREEDY)
    Model(runtime).chat("Why?", reasoning_effort="low", max_tokens=200)  # the scratchpad is in no template
    assert [runtime.tokenizer.decode(job.decoder.params.draft_prompt) for job in gate.jobs] == ["Q: Why? A:", ""]


def test_closing_frees_the_model(model_folder):
    model = unmask.load(model_folder, threads=1)
    ended = model.stream_chat("?", **GREEDY)
    reply = ended.reply()
    backend = weakref.ref(model._runtime.backend)
    model.close()
    assert (backend(), ended.reply()) == (None, reply)
    with pytest.raises(unmask.UnmaskError, match="has been closed"):
        model.chat("?")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_after_a_fork_a_model_says_so_and_can_be_loaded_again(model_folder):
    argv = [sys.executable, "-c", FORKING, str(model_folder)]
    run = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert (run.returncode, "did not survive a fork" in run.stdout) == (0, True), run.stderr
