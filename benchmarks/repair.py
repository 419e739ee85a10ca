"""A one-line repair of a 150-line page, as `unmask build` makes it, against writing the page again with `plain`."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tests.support import merge_cases
from tests.support.servers import UNMASK, Server, serving
from unmask.building.asking import Author, Said
from unmask.building.checks import problems_of
from unmask.frontend.runtime import DEFAULT_MODEL
from unmask.measure.browser import find_chromium

_TASK = "A bakery's home page, with an order form."
_SCRIPT = """  <script>
    const form = document.getElementById("order-form");
    const note = document.getElementById("status");
    const orders = [];

    function thanks(name, loaves) {
      const noun = loaves === 1 ? "loaf" : "loaves";
      return `Thank you, ${name}! ${loafs} ${noun} will be ready at noon.`;
    }

    function order(event) {
      event.preventDefault();
      const fields = new FormData(form);
      const name = fields.get("name");
      const loaves = Number(fields.get("loaves"));
      orders.push({ name, loaves });
      note.textContent = thanks(name, loaves);
      form.reset();
    }

    form.addEventListener("submit", order);
    note.textContent = "Orders close at ten.";
  </script>
</body>
</html>
"""


class _Timer:
    """Asks with a cold cache, and adds up the whole requests' times."""

    def __init__(self, server: Server, **settings: Any) -> None:
        self._server = server
        self._settings = {"max_tokens": 4096, "reasoning_effort": "none", **settings}
        self.seconds = 0.0
        self.tokens = 0

    def __call__(self, messages: Sequence[Mapping[str, str]], **settings: Any) -> Said:
        reply = self._server.post("/v1/chat/completions", messages=messages, **self._settings | settings)
        self.seconds += reply.seconds
        self.tokens += reply.tokens
        return Said(reply.text, reply.body["choices"][0]["finish_reason"] == "stop")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks repair", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    chromium = find_chromium()
    page = merge_cases.originals()["bakery.html"].partition("  <script>")[0] + _SCRIPT
    problems = problems_of(chromium, page)
    print(f"{len(page.splitlines())} lines: {problems[0].text}")

    ways = {
        "merged patch": (Author.patch, "verified"),
        "predicted rewrite": (Author.rewrite, "verified"),
        "plain rewrite": (Author.rewrite, "plain"),
    }
    with serving(*UNMASK, "--model", args.model, "--threads", args.threads) as server:
        server.post("/v1/completions", prompt="Warm up.")
        for name, (repair, decoding) in ways.items():
            timer = _Timer(server, decoding=decoding)
            repaired = repair(Author(timer, _TASK), page, problems)
            is_mended = repaired is not None and not problems_of(chromium, repaired)
            figures = {"seconds": round(timer.seconds, 1), "tokens": timer.tokens, "mended": is_mended}
            print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()
