from unmask.request import Json


def enforceable(schema: Json, param: str) -> tuple[Json, str | None]:
    return schema, None
