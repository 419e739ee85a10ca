"""Encodes a conversation, with its tools, format and reasoning effort, as a `GenerationRequest`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from unmask.constraints.call_formats import with_marks
from unmask.constraints.formats import Format, format_of
from unmask.constraints.reasoning import reasoning_for
from unmask.constraints.tools import Tools
from unmask.errors import ContextLengthError, RequestError
from unmask.frontend.generation_request import GenerationRequest, OutputRules
from unmask.frontend.interface import Prepared
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.frontend.summary import PreparedWithSummary
from unmask.frontend.tool_prompt import ToolPrompt, tool_prompt
from unmask.frontend.transcript import WithoutStump
from unmask.frontend.turns import repeats_a_call, turns_of, with_instruction, with_system_text
from unmask.request import ChatRequest, Json, Message

_VERBOSITY = {"low": "Keep your answers brief.", "high": "Answer thoroughly, in detail."}
_FORMAT_AFTER_TOOLS = "First call the functions that you need. Only your final answer, after their results, is JSON."
_ENOUGH_CALLS = "If that is all you need, give your final answer in JSON now."
_SUMMARY_REQUEST = "Summarise this reasoning in one or two sentences."
_SUMMARY_TOKENS = 96
_MAX_COUNTED = 1 << 20


def prepare_chat(runtime: Runtime, request: ChatRequest) -> Prepared:
    answer = PreparedGeneration(runtime, encode_chat(runtime, request))
    if not request.reasoning_summary:
        return answer
    return PreparedWithSummary(answer, partial(_prepare_summary, runtime, request))


def encode_chat(runtime: Runtime, request: ChatRequest) -> GenerationRequest:
    form = format_of(request)
    tools = Tools(request)
    urls = [url for message in request.messages for _, url in message.images]
    _check(runtime, request, has_images=bool(urls), is_bound=bool(form or tools.required))

    shown = _shown(runtime, request, form, tools)
    prompt = runtime.encode_chat(shown.turns, **_template_variables(request, shown.listed))
    prompt, images = runtime.backend.place_images(prompt, urls) if urls else (prompt, [])

    if shown.calls:
        grammar, calls = tools.grammar(runtime.vocabulary, with_marks(shown.calls, runtime.vocabulary), form)
        rules = OutputRules(grammar, form, tools, calls)
    else:
        rules = OutputRules.of(runtime.vocabulary, form)
    encoded = GenerationRequest(runtime.checked(prompt, "messages"), request, is_chat=True, images=images, rules=rules)
    if request.continue_final_message:
        return _continuing(runtime, encoded, request.messages[-1].content)
    # Else the draft model reads the prompt's text, since its own template would leave a part of that out.
    if request.add_generation_prompt and not (shown.listed or images):
        encoded = replace(encoded, draft_prompt=runtime.draft_prompt(shown.turns))
    return _with_reasoning(runtime, encoded, request)


def count_tokens(runtime: Runtime, request: ChatRequest) -> int:
    """Of the prompt, even past the context: agents ask so as to know how much to drop."""
    with contextlib.suppress(ContextLengthError):
        return len(encode_chat(runtime, request).prompt)
    shown = _shown(runtime, request, format_of(request), Tools(request))
    tokens = runtime.tokenizer.encode_chat(shown.turns, _MAX_COUNTED, **_template_variables(request, shown.listed))
    begun = request.messages[-1].content if request.continue_final_message else ""
    count = len(tokens) + len(runtime.tokenizer.encode(begun, add_special_tokens=False, limit=_MAX_COUNTED))
    if count > _MAX_COUNTED:
        raise ContextLengthError(count, runtime.context, "messages")
    return count


def _shown(runtime: Runtime, request: ChatRequest, form: Format | None, tools: Tools) -> ToolPrompt:
    messages = request.messages[:-1] if request.continue_final_message else request.messages
    turns = _with_instructions(turns_of(messages, runtime.tokenizer.template), request, form, tools)
    return tool_prompt(runtime.tokenizer, turns, tools)


def _check(runtime: Runtime, request: ChatRequest, has_images: bool, is_bound: bool) -> None:
    if request.echo:
        raise RequestError("echo needs a prompt rather than messages; leave it out.", "echo")
    if has_images and not runtime.checkpoint.architecture.takes_images:
        raise RequestError(f"{runtime.checkpoint.name} takes no images; send text alone.", "messages")
    if request.continue_final_message:
        *earlier, last = request.messages
        if not earlier or last.role != "assistant" or last.tool_calls or last.images:
            message = "continue_final_message needs a last message with the assistant's text, and one before it."
            raise RequestError(message, "continue_final_message")
        if is_bound:
            message = "An answer that has been begun cannot be held to a format or a forced tool; leave one out."
            raise RequestError(message, "continue_final_message")


def _with_instructions(turns: list[Json], request: ChatRequest, form: Format | None, tools: Tools) -> list[Json]:
    if request.verbosity in _VERBOSITY:
        turns = with_system_text(turns, _VERBOSITY[request.verbosity])
    if not form or not form.instruction or tools.required:
        return turns
    if tools.functions:  # beside the question, the format would be obeyed at once, with made-up values
        if repeats_a_call(turns):  # barred from prose, a small model would go on calling for ever
            turns = [*turns[:-1], turns[-1] | {"content": f"{turns[-1]['content']}\n\n{_ENOUGH_CALLS}"}]
        return with_system_text(turns, f"{_FORMAT_AFTER_TOOLS} {form.instruction}")
    return with_instruction(turns, form.instruction)


def _template_variables(request: ChatRequest, tools: Sequence[Json]) -> Json:
    variables: Json = {"tools": tools} if tools else {}
    if request.reasoning_effort:
        variables["enable_thinking"] = request.reasoning_effort != "instant"
    variables |= request.chat_template_kwargs
    if request.continue_final_message:  # an answer that has begun is past its reasoning
        return variables | {"enable_thinking": False}
    return variables | {"add_generation_prompt": request.add_generation_prompt}


def _continuing(runtime: Runtime, encoded: GenerationRequest, begun: str) -> GenerationRequest:
    """The text may end inside what would be one token, so the model writes its last token again."""
    tokenizer = runtime.tokenizer
    prompt = runtime.checked([*encoded.prompt, *tokenizer.encode_text(begun)], "messages")
    stump = tokenizer.decode(prompt[-5:]).removeprefix(tokenizer.decode(prompt[-5:-1]))
    if not (stump and begun.endswith(stump)):  # as when the last token is a part of a character
        return replace(encoded, prompt=prompt, continues_text=True)
    return replace(
        encoded, prompt=prompt[:-1], continues_text=True, stump=prompt[-1], text_filter=WithoutStump(len(stump))
    )


def _with_reasoning(runtime: Runtime, encoded: GenerationRequest, request: ChatRequest) -> GenerationRequest:
    switched_off = request.chat_template_kwargs.get("enable_thinking") is False
    effort = "instant" if switched_off else request.reasoning_effort
    reasoning = reasoning_for(runtime.tokenizer, encoded.prompt, effort)
    if reasoning is None:
        return encoded
    if encoded.rules and encoded.rules.calls and not reasoning.prefill:
        reasoning = replace(reasoning, calling=encoded.rules.calls.trigger_token)
    if request.thinking_token_budget is not None:
        reasoning = replace(reasoning, most=request.thinking_token_budget)
    prompt = [*encoded.prompt, *reasoning.prefill]
    room = min(request.max_tokens or runtime.context, runtime.context - len(prompt))
    if reasoning.prefill and reasoning.within(room) <= 0:
        warning = "reasoning_effort is not applied: the token budget leaves no room to reason."
        return replace(encoded, warnings=[warning])
    draft_prompt = () if reasoning.prefill else encoded.draft_prompt
    return replace(encoded, prompt=prompt, draft_prompt=draft_prompt, reasoning=reasoning)


def _prepare_summary(runtime: Runtime, asked: ChatRequest, thoughts: str) -> Prepared:
    latest = runtime.tokenizer.decode(runtime.tokenizer.encode_text(thoughts)[-(runtime.context // 4) :])
    request = ChatRequest(
        messages=[Message(role="user", content=f"{_SUMMARY_REQUEST}\n\n{latest}")],
        max_tokens=_SUMMARY_TOKENS,
        temperature=0,
        reasoning_effort="instant",
        **asked.caching(),
    )
    return prepare_chat(runtime, request)
