"""Requests in, typed deltas out.

Down: `chat.py`, `completion.py` or `blanks.py` encodes a checked request as one `GenerationRequest`, and `prepare.py`
opens its decoders. Up: `generation.py` turns the tokens that the engine settles into the deltas of `deltas.py`.
"""
