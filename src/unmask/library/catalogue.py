"""A few models worth trying, under short names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    short_name: str
    source: str
    gigabytes: tuple[float, float]  # of memory with int4 and with int8 weights, the drafter apart
    good_for: str  # where it has not run, an expectation from its size and its makers' claims
    has_run: bool = False  # on its real weights. The others' families have run on tiny random checkpoints
    denoiser: str | None = None  # a published one, which `pull` fetches with it

    def weights_within(self, memory: int) -> str | None:
        """The type of weights that fits. As at a start, int8 must leave a quarter of the memory free."""
        int4, int8 = (size * 2**30 for size in self.gigabytes)
        if int8 * 4 / 3 <= memory:
            return "int8"
        return "int4" if int4 <= memory else None


CATALOGUE = (
    Entry("smol-diffusion", "smol-diffusion", (0.3, 0.3), "Watching true diffusion, and filling blanks", has_run=True),
    Entry("smollm2:135m", "HuggingFaceTB/SmolLM2-135M-Instruct", (0.3, 0.3), "Drafting, and tests", has_run=True),
    Entry(
        "smollm2:360m",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        (0.4, 0.6),
        "Short answers and small functions",
        has_run=True,
    ),
    Entry(
        "smollm3",
        "HuggingFaceTB/SmolLM3-3B",
        (2.2, 3.4),
        "Chat, maths, tools, thinking and simple web pages",
        has_run=True,
    ),
    Entry("tiny-a2d", "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1", (0.7, 0.9), "Short answers by block diffusion"),
    Entry("sdar:4b", "JetLM/SDAR-4B-Chat", (2.8, 4.5), "Chat and code by block diffusion"),
    Entry("qwen3:4b", "Qwen/Qwen3-4B", (2.8, 4.5), "Chat, code and tools", denoiser="z-lab/Qwen3-4B-DFlash-b16"),
    Entry("qwen3:8b", "Qwen/Qwen3-8B", (5.0, 8.2), "Longer programs, and agents", denoiser="z-lab/Qwen3-8B-DFlash-b16"),
    Entry(
        "nemotron-diffusion:8b",
        "nvidia/Nemotron-Labs-Diffusion-8B",
        (5.2, 8.6),
        "Longer programs; it drafts for itself by diffusion",
    ),
    Entry("llada:8b", "GSAI-ML/LLaDA-8B-Instruct", (5.1, 8.3), "Filling blanks; slow without a GPU"),
    Entry("dream:7b", "Dream-org/Dream-v0-Instruct-7B", (4.6, 7.6), "Filling blanks; slow without a GPU"),
    Entry("llada2.1-mini", "inclusionAI/LLaDA2.1-mini", (9.7, 17), "Whole pages and games, by block diffusion"),
)


def entry_for(name: str) -> Entry | None:
    """By its short name or its hub name."""
    return next((entry for entry in CATALOGUE if name.lower() in (entry.short_name, entry.source.lower())), None)
