"""The chat page's files. They need no key, since the page is what asks for one."""

from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).with_name("page")
# Not from `mimetypes`, whose answers depend on the system: a browser refuses a module of any other type.
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; font-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types markdown"
    ),
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new ones
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a browser would look up the host of each link in a reply
}

# By the path of its URL. No other file can be asked for.
PAGE_FILES = {
    "/" if file.suffix == ".html" else f"/page/{file.relative_to(_FOLDER).as_posix()}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in _TYPES
}


async def page_file(request: web.Request) -> web.Response:
    file = PAGE_FILES[request.path]
    return web.Response(body=file.read_bytes(), headers=_HEADERS | {"Content-Type": _TYPES[file.suffix]})
