"""Turns a conversation, with its tools, format and reasoning effort, into an answer that is ready to start."""

import json
from collections.abc import Sequence
from functools import partial

from unmask.constraints import reasoning, tool_prompt
from unmask.constraints.call_formats import own_format, with_marks
from unmask.constraints.formats import format_of
from unmask.constraints.tools import Tools
from unmask.errors import RequestError
from unmask.frontend.generation_request import GenerationRequest, OutputRules
from unmask.frontend.interface import Prepared
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.frontend.summary import PreparedWithSummary
from unmask.loading.template import with_image_marks
from unmask.request import ChatRequest, Json, Message

_SUMMARY_REQUEST = "Summarise this reasoning in one or two sentences."
_SUMMARY_TOKENS = 96


def prepare_chat(runtime: Runtime, request: ChatRequest) -> Prepared:
    answer = PreparedGeneration(runtime, encode_chat(runtime, request))
    if not request.reasoning_summary:
        return answer
    return PreparedWithSummary(answer, partial(_prepare_summary, runtime, request))


def encode_chat(runtime: Runtime, request: ChatRequest) -> GenerationRequest:
    messages = request.messages
    if request.echo:
        raise RequestError("echo needs a prompt rather than messages; leave it out.", "echo")
    urls = [url for message in messages for _, url in message.images]
    if urls and not runtime.checkpoint.architecture.takes_images:
        raise RequestError(f"{runtime.checkpoint.name} takes no images; send text alone.", "messages")
    form = format_of(request)
    tools = Tools(request)
    turns = [_turn(message) for message in messages]
    variables = reasoning.template_variables(request.reasoning_effort)

    calls = None
    if tools.functions or any(message.tool_calls or message.role in ("tool", "function") for message in messages):
        calls = own_format(runtime.tokenizer)
        if calls is None or not tools.fit(calls):
            calls, turns = tool_prompt.FORMAT, tool_prompt.as_text(turns, tools.functions, tools.required)
        elif tools.functions:
            variables["tools"] = [{"type": "function", "function": own.model_dump()} for own in tools.functions]
    if form and form.instruction:
        asking = next((turn for turn in reversed(turns) if turn["role"] == "user"), turns[-1])
        asking["content"] += f"\n\n{form.instruction}"
    prompt = runtime.encode_chat(turns, **variables)
    prompt, images = runtime.backend.place_images(prompt, urls) if urls else (prompt, [])
    runtime.checked(prompt, "messages")

    if calls and tools.functions:
        grammar, calls = tools.grammar(runtime.vocabulary, with_marks(calls, runtime.vocabulary), form)
        rules = OutputRules(grammar, strict=form is not None, calls=calls)
    else:
        rules = OutputRules.of(runtime.vocabulary, form)

    notes = []
    if thought := reasoning.reasoning_for(runtime.tokenizer, prompt, request.reasoning_effort):
        room = min(request.max_tokens or runtime.context, runtime.context - len(prompt) - len(thought.prefill))
        if thought.prefill and thought.within(room) <= 0:
            notes.append("reasoning_effort is not applied: the token budget leaves no room to reason.")
            thought = None
        else:
            prompt = [*prompt, *thought.prefill]
    return GenerationRequest(prompt, request, True, images, rules, thought, warnings=notes)


def _turn(message: Message) -> Json:
    """A message as chat templates take it."""
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    turn = {
        "role": role,
        "content": with_image_marks(message.content, (at for at, _ in message.images)),
        **message.model_dump(include={"name", "tool_call_id"}, exclude_defaults=True),
    }
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _decoded(call.function.arguments)},
            }
            for call in message.tool_calls
        ]
    return turn


def _decoded(arguments: str | Json) -> object:
    try:
        decoded = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(decoded, ensure_ascii=False).encode()
    except (ValueError, RecursionError):  # as from a call that was cut short
        return arguments
    return decoded


def _prepare_summary(runtime: Runtime, asked: ChatRequest, thoughts: Sequence[int]) -> Prepared:
    latest = runtime.tokenizer.decode(thoughts[-(runtime.context // 4) :])
    message = Message(role="user", content=f"{_SUMMARY_REQUEST}\n\n{latest}")
    request = ChatRequest(
        messages=[message], max_tokens=_SUMMARY_TOKENS, temperature=0, reasoning_effort="instant", **asked.caching()
    )
    return prepare_chat(runtime, request)
