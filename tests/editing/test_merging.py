"""The program behind apply."""

import cProfile
import pstats
import random
from collections import Counter

import pytest

from tests.support import merge_cases
from unmask.editing.merging import merge

M = "// ... existing code ..."
FILE = """import os

LIMIT = 10


def read(path):
    with open(path) as file:
        return file.read()


def size(path):
    text = read(path)
    count = len(text)
    return min(count, LIMIT)


def main():
    print(size(os.environ["FILE"]))
"""


def merged(file, *update):
    result = merge(file, "\n".join(update))
    return result.text({doubt for doubt in result.doubts if doubt.likely_replaced})


@pytest.mark.parametrize("case", merge_cases.cases(), ids=lambda case: case.name)
def test_the_benchmarks_merges_lose_nothing_and_leave_the_model_a_right_answer(case):
    result = merge(case.original, case.update)
    wanted = set(case.expected.splitlines())
    assert result.text({d for d in result.doubts if not wanted.issuperset(d.text.splitlines())}) == case.expected


@pytest.mark.parametrize(
    "marker",
    [
        M,
        "# ... existing code ...",
        "  /* ... existing code ... */",
        "{/* ...existing code... */}",
        "<!-- … existing markup … -->",
        "-- ... EXISTING CODE ...",
        ";; ... existing code ...",
        "% ... existing code ...",
        "(* ... existing code ... *)",
        "' ... existing code ...",
        "REM ... existing code ...",
        "\t# ...",
        "...",
        "... existing code ...",
        "# ... imports and helpers ...",
        "// ... rest of the file is unchanged",
        "# (rest of the code remains the same)",
        "// existing methods...",
    ],
)
def test_a_marker_may_be_any_kind_of_comment(marker):
    got = merged(FILE, marker, "    text = read(path)", "    text = text.strip()", "    count = len(text)", marker)
    assert got == FILE.replace("    count =", "    text = text.strip()\n    count =")


@pytest.mark.parametrize(
    "line", ["...others,", '"... other things",', "# Keep the existing value.", "...     same = 1", "wait()  # ..."]
)
def test_code_that_resembles_a_marker_is_code(line):
    assert merged(FILE, M, "import os", line, "", "LIMIT = 10", M) == FILE.replace("os\n", f"os\n{line}\n", 1)


def test_dots_are_the_body_of_a_new_stub_but_stand_for_that_of_an_old_function():
    assert merged(FILE, M, "", "", "def close():", "    ...") == FILE + "\n\ndef close():\n    ...\n"
    assert merged(FILE, M, "def size(path: str):", "    ...") == FILE.replace("size(path):", "size(path: str):")


def test_a_marker_inside_a_line_keeps_the_body():
    file = "function a() {\n  one();\n  two();\n}\n"
    assert merged(file, "async function a() { /* ... existing code ... */ }") == f"async {file}"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("ended", [True, False])
@pytest.mark.parametrize("update_newline", ["\n", "\r\n"])
def test_a_file_keeps_the_way_it_was_saved(newline, bom, ended, update_newline):
    def saved(text):
        text = text.replace("    ", "\t").replace("read(path)\n", "read(path)  \n").replace("\n\n\n", "\n\t\n\n")
        return bom + text.replace("\n", newline).removesuffix("" if ended else newline)

    update = [M, "    text = read(path)", "    count = len(text.split())", "    return min(count, LIMIT)", "", ""]
    update += ["def main():", '    print(size(os.environ["FILE"]))', "    return 0"]
    wanted = FILE.replace("len(text)", "len(text.split())") + "    return 0\n"
    assert merged(saved(FILE), update_newline.join(update)) == saved(wanted)


def test_an_update_without_markers_deletes_no_function():
    update = ["def read(path):", "    return Path(path).read_text()", "", "", "def main():", "    return 0"]
    got = merged(FILE, *update)
    assert got.startswith("import os\n\nLIMIT = 10\n\n\ndef read(path):\n    return Path(path).read_text()\n\n\n")
    assert FILE[FILE.index("def size") : FILE.index("def main")] in got


def test_a_whole_file_replaces_the_file_but_one_cut_short_does_not():
    changed = FILE.replace("LIMIT = 10\n\n\n", "\n").replace("min(count, LIMIT)", "count")
    assert merged(FILE, changed) == changed
    cut = merge(FILE, FILE[: FILE.index("\n\ndef main")])
    assert (cut.text(()), cut.warnings) == (
        FILE,
        ["The update leaves out the file's beginning or end, which was kept."],
    )


def test_changes_may_come_in_any_order():
    got = merged(FILE, M, "def main():", "    setup()", "    " + M, "LIMIT = 99", M)
    assert got == FILE.replace("= 10", "= 99").replace("main():\n", "main():\n    setup()\n")


def test_code_with_no_place_is_added_with_a_warning():
    result = merge(FILE, f"{M}\nVERBOSE = True\n{M}")
    assert result.text(()) == FILE + "VERBOSE = True\n"
    assert result.warnings == ["Nothing says where 'VERBOSE = True' goes; it follows line 18."]


@pytest.mark.parametrize(("file", "update", "wanted"), [(FILE, "", FILE), (FILE, M, FILE), ("", f"{M}\nx\n", "x\n")])
def test_an_empty_side(file, update, wanted):
    assert merged(file, update) == wanted


def program(functions):
    """Much alike, so that only a few lines tell one place from another."""
    body = "def f{0}(x):\n    if x is None:\n        return None\n    y = step(x, {0})\n    log(y)\n    return y\n\n"
    return "".join(map(body.format, range(functions))).splitlines(keepends=True)


def changed(rows, places, probability):
    """An update with a change after each of these rows, and the file that it should give."""
    update, wanted = [M + "\n"], list(rows)
    for at in places:
        new = probability.choice([[], [rows[at + 1], f"    check(y, {at})\n"], [f"    report(y, level={at})\n"]])
        update += [*rows[at - probability.randrange(4) : at + 1], *new, rows[at + 2], M + "\n"]
        wanted[at + 1] = "".join(new)
    return "".join(update), "".join(wanted)


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_with_context_come_out_exactly(seed):
    probability, rows = random.Random(seed), program(40)
    update, wanted = changed(
        rows, sorted(probability.sample(range(3, len(rows), 7), probability.randint(1, 12))), probability
    )
    assert merged("".join(rows), update) == wanted


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_update_its_lines_are_kept_and_none_is_invented(seed):
    probability = random.Random(seed)
    original = list(merge_cases.originals().values())[seed].splitlines()
    for _ in range(60):
        file = probability.sample(original, probability.randrange(6)) if probability.random() < 0.3 else original
        update = []
        for _ in range(probability.randrange(7)):
            at = probability.randrange(len(original))
            piece = original[at : at + probability.randrange(6)]
            update += probability.choice([piece, piece, [row + " x" for row in piece], [M], ["  " + M], [""], ["}"]])
        result = merge("\n".join(file), "\n".join(update))
        had, given, least, most = (
            Counter(filter(None, map(str.strip, rows)))
            for rows in (file, update, result.text(result.doubts).splitlines(), result.text(()).splitlines())
        )
        del given[M]
        assert given <= least <= most <= had + given


@pytest.mark.parametrize("shape", ["many hunks", "one hunk", "whole file", "all alike", "no context"])
def test_work_grows_with_the_file_and_no_faster(shape):
    def steps(functions):
        rows = program(functions)
        file, update = {
            "many hunks": (rows, changed(rows, range(3, len(rows), 14), random.Random(0))[0]),
            "one hunk": (rows, changed(rows, [len(rows) - 4], random.Random(0))[0]),
            "whole file": (rows, "".join(rows).replace("log(", "note(")),
            "all alike": (["x = 0\n"] * len(rows), "x = 0\nx = 0\ny = 1\n" * functions),
            "no context": (rows, "".join(f"{M}\n    y = step(x, {at}, z)\n" for at in range(functions))),
        }[shape]
        with cProfile.Profile() as profile:
            merge("".join(file), update)
        return pstats.Stats(profile).total_calls

    assert steps(150) < 4 * steps(50)
