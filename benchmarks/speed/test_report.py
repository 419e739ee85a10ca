"""The arithmetic and the chart of `python -m benchmarks`, on recorded answers."""

from unittest import mock
from xml.etree import ElementTree

from benchmarks.speed import chart, turns
from tests.support.servers import Timed


def answer(seconds, tokens, text="Fine.", passes=0):
    body = {"usage": {"completion_tokens": tokens}, "choices": [{"message": {"content": text}}]}
    return Timed(seconds, body | {"timings": {"forward_passes": passes}})


def test_a_prompt_that_loops_for_one_is_dropped_for_all():
    rounds = [
        {"peer": answer(1, 10), "ours": answer(1, 31, passes=10)},
        {"peer": answer(1, 200, "again and " * 100), "ours": answer(9, 9, passes=8)},
        {"peer": answer(3, 90), "ours": answer(1, 71, passes=40)},
    ]
    wanted = {"prompts": 2, "dropped": 1, "tokens_per_s": {"peer": 25, "ours": 51}, "tokens_per_pass": {"ours": 2}}
    assert turns.summarise(rounds) == wanted


def test_finalists_drop_out_by_their_speed_so_far_and_ours_never_do():
    seconds = {"steady": [2, 2, 2], "slow": [3], "fading": [1, 9], "ours": [50, 50, 50]}
    answers = {name: [answer(own, 12) for own in times] for name, times in seconds.items()}
    contenders = {name: (mock.Mock(**{"post.side_effect": own}), {}) for name, own in answers.items()}
    rounds = turns.answer_all(contenders, "abc", finalists=["slow", "fading", "steady"])
    assert turns.summarise(rounds)["tokens_per_s"] == {"steady": 6, "ours": 0.24}
    assert [server.post.call_count for server, _ in contenders.values()] == [3, 1, 2, 3]


def test_the_chart_compares_with_the_peers_best_setting_and_names_stay_text():
    rates = {"llama.cpp": 20, "llama.cpp, ngram-mod": 25, "plain": 50, "context": 70, "verified": 100}
    drawn = ElementTree.fromstring(chart.draw({"int8": {"workloads": {"<b>": {"tokens_per_s": rates}}}}))
    assert [text.text for text in drawn.iterfind("{*}text")][-4:] == ["<b>, int8", "25", "50 (2.0x)", "100 (4.0x)"]
    assert [float(bar.get("width")) for bar in drawn.iterfind("{*}rect")][-3:] == [135, 270, 540]
