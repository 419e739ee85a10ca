import json
import random

import pytest

from unmask.measure import sse


def cut(stream, dice):
    places = sorted(dice.choices(range(len(stream) + 1), k=dice.choice([0, 3, len(stream)])))
    return [stream[start:end] for start, end in zip([0, *places], [*places, len(stream)], strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_any_spelling_cut_anywhere_gives_the_same_events(seed):
    dice = random.Random(seed)
    for _ in range(50):
        sent = [{"text": "".join(dice.choices("a :é░🙂\n\r\u2028\x85", k=dice.randrange(9)))} for _ in range(5)]
        lines = []
        for event in sent:
            lines += dice.choice([[], [": keep-alive", ""], ["event: ping", "data: 1", ""], ["id: 7"], [""]])
            spelt = json.dumps(event, ensure_ascii=False, indent=dice.choice([None, 1]))
            lines += [*(dice.choice(["data:", "data: "]) + line for line in spelt.split("\n")), ""]
        text = dice.choice(["\n", "\r\n", "\r"]).join([*lines, "data: [DONE]", "", "data: after the end", "", ""])
        assert list(sse.events(cut((dice.choice(["", "\ufeff"]) + text).encode(), dice))) == sent


def test_noise_gives_events_or_a_stream_error():
    dice, outcomes = random.Random(0), set()
    parts = [b"data:", b"event:", b"error", b"\n", b"\n\n", b"\r", b"{}", b"[", b"\xff", b'{"error":1}', b"[DONE]"]
    for _ in range(3000):
        try:
            outcomes |= {type(event) for event in sse.events(cut(b"".join(dice.choices(parts, k=8)), dice))}
        except sse.StreamError as error:
            outcomes.add(type(error))
    assert outcomes == {dict, sse.StreamError}


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (b'data: {"error": {"message": "out of\\u001b memory"}}\n\n', "mid-stream: out of memory"),
        (b"event: error\ndata: overloaded\n\n", "mid-stream: overloaded"),
        (b"data: <html>\n\n", "not a JSON object"),
        (b"data: " + b"[" * 100_000 + b"\n\n", "not a JSON object"),
        (b"data: " + b"x" * sse.MAX_EVENT_BYTES, "larger than 16 MB"),
    ],
    ids=["error", "named error", "html", "deep", "endless"],
)
def test_a_bad_stream_is_named(stream, message):
    with pytest.raises(sse.StreamError, match=message):
        list(sse.events([stream]))
