"""Fills a model's whole context over HTTP, and checks the answer against float32 transformers."""

import argparse
import json
from pathlib import Path

from tests.support.long_context import ANSWER_TOKENS, fill
from tests.support.servers import UNMASK, serving
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.download import SMALL_MODEL
from unmask.loading.tokenizer import Tokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks long_context", description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="the prompt is their beginning")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    checkpoint = Checkpoint(args.model)
    length = checkpoint.architecture.context - ANSWER_TOKENS
    tokens = Tokenizer(checkpoint).encode("\n".join(path.read_text("utf-8") for path in args.texts))
    if len(tokens) < length:
        parser.error(f"the texts have {len(tokens)} tokens, and {length} are needed")
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as started:
        print(json.dumps(fill(started, checkpoint.folder, tokens[:length]), indent=2))
