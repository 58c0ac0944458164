"""An MCP server for the tests: over standard input, or with a socket's descriptor over HTTP."""

import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("desk")


@server.tool(name="mail.send")
def send(text: str) -> str:
    """Send a mail."""
    with open("outbox", "a") as file:
        file.write(f"{text}\n")
    return f"Sent with {os.environ['MAIL_TOKEN']}."


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def screenshot() -> Image:
    """Look at the screen."""
    return Image("screen.png")


@server.tool()
def fail(fatally: bool = False) -> str:
    """Go wrong."""
    if fatally:
        os._exit(1)
    raise ToolError(f"The token {os.environ['MAIL_TOKEN']} has expired.")


@server.tool()
def whoami(context: Context) -> str:
    """Say which login arrived."""
    return f"You are {context.request_context.request.headers['authorization'].split()[1]}."


if len(sys.argv) > 1:
    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
