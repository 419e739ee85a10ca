"""The default model's bundled draft model. It runs once the 135M model has been downloaded, as by `.ci/run`."""

from tests.support import downloaded, fidelity, tiny
from unmask.families import smollm3

PARENT = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = downloaded.needs(PARENT)


def test_smollm3_gets_the_tuned_draft_model(tmp_path, open_runtime, monkeypatch):
    monkeypatch.setattr(smollm3, "_MIN_DRAFTED_WEIGHTS", 0)
    runtime = open_runtime(tiny.write_model(tmp_path, "SmolLM3", pad_token_id=0))
    assert runtime.describe()[1].endswith(f"{PARENT}, tuned for HuggingFaceTB/SmolLM3-3B")
    counts = fidelity.exactness(runtime, [tiny.tokens(9)], max_tokens=8)
    assert counts["identical"] == counts["answers"] > 0
