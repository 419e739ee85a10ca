"""Mercury's decisions: typed questions about a state, answered with probabilities."""

import uuid
from collections.abc import Mapping, Sequence

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict

from unmask.frontend.decisions import PreparedDecisions
from unmask.frontend.deltas import Delta
from unmask.frontend.runtime import Runtime
from unmask.library.residents import Residents
from unmask.reply import Decision, Reply
from unmask.request import Json
from unmask.request.decisions import DecisionRequest, Question, ScoreQuestion
from unmask.server.openapi import COUNT, STRING, object_of
from unmask.server.protocols import routes

_SCHEMA = object_of(
    model=STRING,
    answers={"type": "object", "additionalProperties": object_of(type={"enum": ["noul", "choice", "score"]})},
    usage=object_of(input_tokens=COUNT, output_tokens=COUNT),
)


class DecisionBody(DecisionRequest):
    model_config = ConfigDict(extra="ignore")

    model: str | None = None


class DecisionWriter:
    streams = False

    def __init__(self, body: DecisionBody, runtime: Runtime) -> None:
        self.id = f"decision-{uuid.uuid4().hex}"
        self._questions = body.questions
        self._model = runtime.checkpoint.name

    def whole(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        answers = {name: _answer(self._questions[name], decision) for name, decision in reply.decisions.items()}
        usage = {"input_tokens": reply.usage.prompt_tokens, "output_tokens": 0}
        return {"model": self._model, "answers": answers, "usage": usage}

    def events(self, news: Mapping[int, Sequence[Delta]], replies: Sequence[Reply]) -> str:
        raise NotImplementedError("decisions are never streamed")

    def failure(self, error: Json) -> str:
        raise NotImplementedError("decisions are never streamed")


def add_routes(app: FastAPI, models: Residents) -> None:
    async def decide(request: Request, body: DecisionBody) -> Response:
        runtime = await routes.lease(request, models, body.model)
        writer = DecisionWriter(body, runtime)
        return await routes.answer(request, runtime, writer, lambda: [PreparedDecisions(runtime, body)])

    routes.post(app, "/v1/decisions", DecisionBody, decide, _SCHEMA)


def _answer(question: Question, decision: Decision) -> Json:
    if decision.type == "noul":
        return {"type": "noul", "noul": decision.probabilities["yes"]}
    odds = {"probabilities": decision.probabilities, "confidence": decision.confidence}
    if isinstance(question, ScoreQuestion):
        legend = dict(zip(decision.probabilities, question.criteria, strict=True))
        return {"type": "score", "score": decision.score, "legend": legend, **odds}
    return {"type": "choice", "choice": decision.choice, **odds}
