"""Makes a tiny random model say what a test needs, wherever its rules allow."""

import json

import tokenizers

from tests.support import tiny


def speak(runtime, text):
    """From now on each causal answer follows `text`, and then ends. Drafts and masks still go through the backend."""
    tokens = [*runtime.tokenizer.encode(text, add_special_tokens=False), tiny.END]
    backend, engine = runtime.backend, runtime.engine
    prompts = []

    def nudged(segment, read):
        at = segment.rows[read.row].position + 1 - len(prompts[-1])
        wanted = tokens[min(max(at, 0), len(tokens) - 1)]
        bias = dict(read.bias or {})
        return read._replace(bias=bias | {wanted: bias.get(wanted, 0) + 40})

    def run(segments):
        for segment in segments:
            segment.logits_requests = [nudged(segment, read) for read in segment.logits_requests]
        return type(backend).run(backend, segments)

    def submit(request):
        prompts.append(request.decoder.params.prompt)
        type(engine).submit(engine, request)

    backend.run, engine.submit = run, submit
    return prompts


def with_template(folder, template, controls=(), words=()):
    """A tiny model with another template, and more tokens: control tokens, and others that are only added."""
    tiny.write_model(folder, vocab_size=tiny.VOCABULARY + 12, max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(controls))
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def tool(name, required=None, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties if required is None else required),
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
