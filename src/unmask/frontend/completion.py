"""Continues a raw prompt, with no chat template."""

from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.interface import Prepared
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.request import Settings, TextOrTokens


def prepare_completion(
    runtime: Runtime, prompt: TextOrTokens, settings: Settings, add_special_tokens: bool = True
) -> Prepared:
    if isinstance(prompt, str) and not add_special_tokens:
        prompt = runtime.tokenizer.encode(prompt, add_special_tokens=False, limit=runtime.context)
    return PreparedGeneration(runtime, GenerationRequest(runtime.encode_prompt(prompt), settings))
