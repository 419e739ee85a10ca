"""The page at `/`: static files that call the same HTTP API as any other client."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).parent / "static"
_PREFIX = "/playground/"
# Not from `mimetypes`: on Windows it asks the registry, where .js is often text/plain.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}

_PAGE = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
}
# A page that the model wrote may run what it holds, in an origin of its own, and reach nothing.
_PREVIEW = {
    "content-security-policy": (
        "sandbox allow-scripts allow-forms allow-modals allow-pointer-lock; default-src 'none'; "
        "script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:; "
        "media-src data: blob:; font-src data:; base-uri about:; form-action 'none'; frame-ancestors 'self'"
    ),
    "connection-allowlist": "()",  # also covers WebRTC and preconnect, which a content security policy does not
    "x-dns-prefetch-control": "off",
}
_COMMON = {"cache-control": "no-cache", "referrer-policy": "no-referrer", "x-content-type-options": "nosniff"}


def is_playground(path: str) -> bool:
    """These paths hold nothing but the package's own files, so they need no API key."""
    return path == "/" or path.startswith(_PREFIX)


def add_playground(app: FastAPI) -> None:
    files = {
        _PREFIX + file.relative_to(_FOLDER).as_posix(): file
        for file in _FOLDER.rglob("*")
        if file.suffix in _MEDIA_TYPES
    }
    files["/"] = files.pop(f"{_PREFIX}index.html")

    def send(request: Request) -> Response:
        name = request.path_params.get("name")
        if not (file := files.get("/" if name is None else _PREFIX + name)):
            raise HTTPException(404)
        content = file.read_bytes()
        headers = _COMMON | (_PREVIEW if name == "preview.html" else _PAGE)
        headers["etag"] = f'"{hashlib.sha256(content + repr(headers).encode()).hexdigest()[:16]}"'
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[file.suffix])

    for path in ("/", _PREFIX + "{name:path}"):
        app.add_route(path, send, methods=["GET", "HEAD"])
