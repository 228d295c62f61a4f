"""A server on the official Python SDK.

Usage: sdk_server.py stdio|modern-stdio|http|https|sse [PORT]
For https, the working folder holds server.pem and server.key.
"""

import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.runner import _serve_modern_stream
from mcp.server.stdio import stdio_server
from pydantic import BaseModel

server = MCPServer("python", log_level="WARNING")


class Guest(BaseModel):
    name: str
    seats: int = 2


def ask_for_guest() -> Elicit[Guest]:
    return Elicit("Who is coming?", Guest)


@server.tool()
def add(a: int, b: int | None = None) -> int:
    """Adds two numbers."""
    return a + (b or 0)


@server.tool()
def book(guest: Annotated[Guest, Resolve(ask_for_guest)]) -> str:
    """Asks who is coming, in the way of whichever revision is spoken."""
    return f"{guest.seats} seats for {guest.name}"


@server.tool()
async def count(ctx: Context) -> str:
    """Reports progress."""
    await ctx.report_progress(1, 2, "half way")
    return "counted"


@server.prompt()
def greet(name: str) -> str:
    return f"Say hello to {name}"


@server.resource("notes://{topic}")
def note(topic: str) -> str:
    return f"A note on {topic}"


async def serve_modern_only() -> None:
    """The SDK has no switch for this, so skip the step at which it would choose an era."""
    async with stdio_server() as (read, write):
        await _serve_modern_stream(
            server._lowlevel_server, read, write, lifespan_state=None, raise_exceptions=False
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["stdio"]:
            server.run("stdio")
        case ["modern-stdio"]:
            anyio.run(serve_modern_only)
        case ["http", port]:
            server.run("streamable-http", port=int(port))
        case ["https", port]:
            app = server.streamable_http_app()
            uvicorn.run(app, port=int(port), ssl_certfile="server.pem", ssl_keyfile="server.key")
        case ["sse", port]:
            server.run("sse", port=int(port))
        case _:
            sys.exit(__doc__)
