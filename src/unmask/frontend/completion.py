"""Continues a raw prompt, with no chat template."""

from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.request import Settings, TextOrTokens


def prepare_completion(runtime: Runtime, prompt: TextOrTokens, settings: Settings) -> PreparedGeneration:
    return PreparedGeneration(runtime, GenerationRequest(runtime.encode_prompt(prompt), settings))
