"""Chess as black against a random mover, by the protocol of LLM Chess (github.com/maxim-saplin/llm_chess)."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import chess

from unmask.measure.quality.task import Ask, EvalTask, ItemVerdict, said

MAX_HALF_MOVES = 200
_MAX_MISTAKES = 3  # within one move
_MAX_TURNS = 10  # within one move
_TEMPERATURE = 0.7  # every move opens with the same words, so greedy games would all be alike
_WORTH = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}
_ACTIONS = (
    "- get_current_board, to see the board\n"
    "- get_legal_moves, to list your legal moves in UCI notation\n"
    "- make_move followed by a move in UCI notation, such as make_move e7e5, to end your turn"
)


@dataclass
class ChessGame:
    dice: random.Random
    board: chess.Board = field(default_factory=chess.Board)
    mistakes: int = 0
    forfeit: str = ""


class Chess(EvalTask[ChessGame]):
    name = "chess"
    protocol = "LLM Chess against a random mover: (wins + draws / 2) / games"
    size = 30

    async def play(self, item: int, ask: Ask) -> ChessGame:
        game = ChessGame(random.Random(item))
        board = game.board
        while not (game.forfeit or board.is_game_over() or board.ply() >= MAX_HALF_MOVES):
            if board.turn == chess.WHITE:
                board.push_uci(game.dice.choice(_legal(board)))
            else:
                await self._move(game, ask)
        return game

    def judge(self, played: Mapping[int, ChessGame]) -> dict[int, ItemVerdict]:
        return {item: _verdict(game) for item, game in played.items()}

    def details(self, played: Sequence[ChessGame], tokens: int) -> dict[str, float]:
        scores = [_verdict(game).score for game in played]
        moves = sum(game.board.ply() // 2 + bool(game.forfeit) for game in played)  # the model's, made or tried
        return {
            "wins": scores.count(1),
            "draws": scores.count(0.5),
            "losses": scores.count(0),
            "game_duration": fmean(game.board.ply() / MAX_HALF_MOVES if game.forfeit else 1 for game in played),
            "mistakes_per_1000_moves": 1000 * sum(game.mistakes for game in played) / moves,
            "tokens_per_move": tokens / moves,
            "material_difference": fmean(_material(game.board) for game in played),
        }

    async def _move(self, game: ChessGame, ask: Ask) -> None:
        """Each move is a new dialogue."""
        board = game.board
        allowed = game.mistakes + _MAX_MISTAKES
        messages = [said("user", f"You play chess as black, and it is your turn. Reply with one action:\n{_ACTIONS}")]
        for _ in range(_MAX_TURNS):
            sample = await ask(messages, max_tokens=1024, temperature=_TEMPERATURE, seed=game.dice.randrange(1 << 31))
            reply = sample.text
            move = re.search(r"make_move ([a-z0-9]{4,5})\b", reply.lower())
            if "get_current_board" in reply.lower():
                response = board.unicode()
            elif "get_legal_moves" in reply.lower():
                response = ",".join(_legal(board))
            elif move and move[1] in _legal(board):
                board.push_uci(move[1])
                return
            else:
                game.mistakes += 1
                if game.mistakes == allowed:
                    game.forfeit = "too many mistakes"
                    return
                mistake = f"{move[1]} is not a legal move" if move else "That is no action"
                response = f"{mistake}. Reply with:\n{_ACTIONS}"
            messages += [said("assistant", reply), said("user", response)]
        game.forfeit = "too many turns"


class LegalChess(Chess):
    name = "chess-legal"
    protocol = "not LLM Chess: a JSON schema admits only legal moves; (wins + draws / 2) / games"

    async def _move(self, game: ChessGame, ask: Ask) -> None:
        legal = _legal(game.board)
        properties = {"move": {"type": "string", "enum": legal}}
        schema = {"type": "object", "properties": properties, "required": ["move"], "additionalProperties": False}
        prompt = 'You play chess as black. Reply with your best move in UCI, like {"move": "e7e5"}. FEN: '
        reply = await ask(
            [said("user", prompt + game.board.fen())],
            max_tokens=1024,
            response_format={"type": "json_schema", "json_schema": {"name": "move", "schema": schema, "strict": True}},
        )
        try:
            game.board.push_uci(legal[legal.index(json.loads(reply.text)["move"])])
        except (ValueError, LookupError, TypeError, RecursionError):
            game.mistakes += 1
            game.forfeit = (
                "the token limit cut its move off" if reply.cut else "the endpoint did not keep to the schema"
            )


def _legal(board: chess.Board) -> list[str]:
    return sorted(move.uci() for move in board.legal_moves)


def _verdict(game: ChessGame) -> ItemVerdict:
    outcome = game.board.outcome()
    when = f"after {game.board.ply()} half-moves"
    if game.forfeit:
        return ItemVerdict(0, f"{game.forfeit} {when}")
    if not outcome:
        return ItemVerdict(0.5, f"drawn {when}")
    score = 0.5 if outcome.winner is None else float(outcome.winner == chess.BLACK)
    return ItemVerdict(score, f"{outcome.termination.name.lower().replace('_', ' ')} {when}")


def _material(board: chess.Board) -> int:
    return sum(_WORTH[p.piece_type] * (1 if p.color == chess.BLACK else -1) for p in board.piece_map().values())
