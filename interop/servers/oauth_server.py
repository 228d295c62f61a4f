"""A server behind FastMCP's OAuth issuer, which approves every login. Usage: oauth_server.py http|sse PORT"""

import sys

from fastmcp import FastMCP
from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider
from mcp.server.auth.settings import ClientRegistrationOptions


def main(transport: str, port: int) -> None:
    issuer = InMemoryOAuthProvider(
        base_url=f"http://127.0.0.1:{port}",
        client_registration_options=ClientRegistrationOptions(enabled=True),
    )
    server = FastMCP("guarded", auth=issuer)

    @server.tool
    def secret_number() -> int:
        return 42

    @server.tool
    def expire_tokens() -> str:
        """Ends each access token early, and leaves the refresh tokens good."""
        issuer.access_tokens.clear()
        return "expired"

    server.run("sse" if transport == "sse" else "http", host="127.0.0.1", port=port, show_banner=False)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
