"""What a converted model keeps of its parent, and what it gains. Nothing is timed.

python -m benchmarks conversion NAME_OR_FOLDER [--prompts mt-bench.jsonl] [--thresholds 0.6 0.9]
"""

import argparse
import functools
import json
import math
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unmask.backends.interface import LogitsRequest, Segment, block_rows, causal_rows, pages_for
from unmask.decoding.diffusion.commit import confidence
from unmask.decoding.diffusion.settings import PRESETS
from unmask.frontend.runtime import Options, Runtime
from unmask.loading.changes import Changes
from unmask.loading.converted import FILE_NAME, ConversionRecipe, find_converted
from unmask.loading.download import SMALL_MODEL
from unmask.model import Model
from unmask.request import Settings
from unmask.system import default_threads
from unmask.text.loops import loops
from unmask.training.student import unchanged

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
Exchange = tuple[list[int], list[int]]  # a prompt and its answer

_CLUE_DISTANCE = 64
_NAMES = (
    "Olga Hassan Ingrid Pedro Naomi Felix Amara Victor Greta Omar Lucia Henrik Priya Oscar Helen Ivan Clara Diego "
    "Ruth Kenji Alice Bruno Nadia Simon Irene Marco Fatima Walter Elena Hugo Judith Rafael Agnes Boris Leila Martin "
    "Sofia Edgar Miriam Tariq"
)
# The name is blanked in the first sentence, and given in the last.
_STORIES = (
    ("Last spring my neighbour {} bought an old boat.", "In the end my neighbour {} sold the boat again."),
    ("The new cook, {}, started work in March.", "Everybody agreed that {} had been the right choice."),
    ("One morning {} set out to repair the fence.", "When the fence was done, {} went home to sleep."),
    ("We asked Dr. {} to look at the roof.", "A month later a letter about it came from Dr. {}."),
    ("The prize for the best garden went to {} that year.", "It was the first prize that {} had ever won."),
)
_MEANWHILE = (
    "The weather was poor for weeks, and the road to the village was often under water. The shops closed early, the "
    "buses ran late or not at all, and there was little to do in the evenings but read and listen to the rain. Then "
    "the wind turned, the fields dried out, and the work that had been put off for so long could go on at last.",
    "It was a small town, where news travelled fast and little ever changed. There was a market twice a week, a school "
    "with three classrooms, and a station at which few trains stopped. Most people had lived there all their lives, "
    "and they liked to talk things over at length before they made up their minds about anything at all.",
)


def answers(runtime: Runtime, prompts: Sequence[list[int]], **settings: Any) -> tuple[list[Exchange], dict[str, Any]]:
    """The answers that do not loop, and their figures. Every pass after the prompt is counted."""
    streams = [Model(runtime).stream(prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts)]
    replies = zip(prompts, (stream.reply() for stream in streams), strict=True)
    kept = [(prompt, reply) for prompt, reply in replies if not loops(reply.text)]
    tokens, passes = sum(len(r.token_ids) - 1 for _, r in kept), sum(r.timings.forward_passes for _, r in kept)
    figures = {"tokens per pass": tokens / passes, "looping": f"{len(prompts) - len(kept)} of {len(prompts)}"}
    return [(prompt, reply.token_ids) for prompt, reply in kept], figures


def perplexity(judge: Runtime, exchanges: Sequence[Exchange]) -> float:
    scores = []
    for prompt, answer in exchanges:
        rows = causal_rows(prompt + answer[:-1], 0)
        logits_requests = [LogitsRequest(row, score=token) for row, token in enumerate(answer, len(prompt) - 1)]
        [output] = judge.backend.run([Segment(range(pages_for(len(rows))), rows, logits_requests)])
        scores += [sample.scored for sample in output.samples if sample and sample.scored is not None]
    return math.exp(-sum(scores) / len(scores))


def repairs(runtime: Runtime, exchanges: Sequence[Exchange]) -> dict[str, str]:
    """One token of each block gives way to another of the same answer. One pass then revises the block."""
    model, threshold = runtime.backend.architecture.diffusion, PRESETS["converted"].editing_threshold
    assert model is not None
    assert model.block is not None
    luck, counts = random.Random(0), Counter[str]()
    for prompt, answer in exchanges:
        text, pages = prompt + answer, range(pages_for(len(prompt + answer)))
        runtime.backend.run([Segment(pages, causal_rows(text, 0), [])])
        # From the right, since a block overwrites the cache of the text that it stands on.
        for start in reversed(range(len(prompt), len(text) - model.block, 2 * model.block)):
            truth, planted = text[start : start + model.block], luck.randrange(1, model.block)
            shown = truth.copy()
            shown[planted] = luck.choice([token for token in answer if token != truth[planted]])
            logits_requests = [LogitsRequest(row) for row in range(model.block - 1)]
            [output] = runtime.backend.run([Segment(pages, block_rows(shown, start), logits_requests)])
            for place, sample in enumerate(output.samples, 1):
                assert sample is not None
                right = (sample.token if confidence(sample) > threshold else shown[place]) == truth[place]
                counts.update(
                    {"wrong": 1, "repaired": right} if place == planted else {"right": 1, "spoilt": not right}
                )
    return {
        "wrong tokens repaired": f"{counts['repaired']} of {counts['wrong']}",
        "right tokens spoilt": f"{counts['spoilt']} of {counts['right']}",
    }


def names_restored(runtime: Runtime) -> str:
    """A model that cannot fill continues the text before the blank."""
    model, names, restored = Model(runtime), _NAMES.split(), 0
    for index, name in enumerate(names):
        (first, last), meanwhile = _STORIES[index % len(_STORIES)], _MEANWHILE[index % len(_MEANWHILE)]
        assert len(runtime.tokenizer.encode(meanwhile)) >= _CLUE_DISTANCE
        if runtime.decoding == "diffusion":
            restored += (
                model.fill(f"{first.format('___')} {meanwhile} {last.format(name)}", max_tokens=3).blanks[0] == name
            )
        else:
            restored += name in model.complete(first.partition(" {}")[0], max_tokens=3, temperature=0).text
    return f"{restored} of {len(names)}"


def names_restored_untrained(source: str, parent: Runtime) -> str:
    """The parent with nothing learnt, but shown the whole text in the same way."""
    path = find_converted(source)
    assert path is not None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        recipe = Changes.load(path, parent.checkpoint, ConversionRecipe).recipe
        unchanged(recipe, parent.checkpoint).save(Path(folder) / FILE_NAME, parent.checkpoint)
        return names_restored(Runtime(folder, Options(backend="torch", threads=parent.options.threads)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="smol-diffusion, or a folder that `unmask convert` made.")
    parser.add_argument("--parent", default=PARENT)
    parser.add_argument("--judge", default=SMALL_MODEL, help="It must share the parent's tokenizer.")
    parser.add_argument("--prompts", type=Path, help="MT-Bench's questions, to add to those of prompts.json.")
    parser.add_argument("--thresholds", type=float, nargs="*", default=[0.6, 0.7, 0.9])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=default_threads())
    given = parser.parse_args()

    texts = [text for own in json.loads(Path(__file__).with_name("prompts.json").read_bytes()).values() for text in own]
    if given.prompts:
        texts += [json.loads(line)["turns"][0] for line in given.prompts.read_bytes().splitlines() if line.strip()]
    sources, options = (given.model, given.parent, given.judge), Options(denoiser="none", threads=given.threads)
    converted, parent, judge = (Runtime(source, options) for source in sources)
    prompts = [parent.encode_chat([{"role": "user", "content": text}]) for text in texts]

    def report(label: str, figures: dict[str, Any]) -> None:
        cells = (
            f"{name} {value:.2f}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
        )
        print(f"{label}: {', '.join(cells)}", flush=True)

    @functools.cache
    def baseline(temperature: float, top_p: float = 1) -> tuple[list[Exchange], float]:
        sampling = {"temperature": temperature, "top_p": top_p}
        own, figures = answers(parent, prompts, max_tokens=given.max_tokens, decoding="plain", **sampling)
        report(f"parent, {sampling}", figures | {"perplexity": (judged := perplexity(judge, own))})
        return own, judged

    def compare(temperature: float, **diffusion: Any) -> None:
        settings = {"max_tokens": given.max_tokens, "temperature": temperature, "diffusion": diffusion}
        kept, figures = answers(converted, prompts, **settings)
        ratio = perplexity(judge, kept) / baseline(temperature)[1]
        report(f"{diffusion or 'preset'}, temperature {temperature}", figures | {"perplexity / parent's": ratio})

    compare(0)
    restored = {"converted": names_restored(converted), "parent": names_restored(parent)}
    report("names restored", restored | {"parent shown the whole text": names_restored_untrained(given.model, parent)})
    report("revision", repairs(Runtime(given.model, options), baseline(0)[0]))  # it overwrites a runtime's cache
    compare(Settings().temperature)
    baseline(Settings().temperature, PRESETS["converted"].top_p)
    for threshold in given.thresholds:
        compare(0, threshold=threshold)


if __name__ == "__main__":
    main()
