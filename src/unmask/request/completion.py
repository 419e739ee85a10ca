"""A raw prompt to be continued."""

from typing import Annotated

from pydantic import Field

from unmask.request.fields import Text
from unmask.request.settings import Settings

TextOrTokens = Text | Annotated[list[Annotated[int, Field(strict=True)]], Field(fail_fast=True)]


class CompletionRequest(Settings):
    prompt: TextOrTokens
    suffix: Text | None = None
