"""An MCP server without the SDK, which can send responses that the SDK would reject. As a script it uses stdio."""

import json
import os
import sys
import threading

TOOL_NAMES = ("echo", "wait", "release", "fail_listings", "disconnect", "respond")
# Draft 4's form of `exclusiveMinimum`, which the SDK's check of results rejects.
OUTPUT_SCHEMA = {"type": "object", "properties": {"count": {"minimum": 0, "exclusiveMinimum": True}}}


class RawMcpServer:
    def __init__(self, use_sse=False):
        self.use_sse = use_sse
        self.waiting = threading.Event()
        self.released = threading.Event()
        self.listing_statuses = []

    def handle_message(self, method, parameters):
        """Return an HTTP status and the response's `result` or `error`, or None to disconnect."""
        if method == "initialize":
            info = {"name": "raw", "version": "1"}
            return 200, {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
        if method == "tools/list" and self.listing_statuses:
            return self.listing_statuses.pop(), {"error": {"code": -32603, "message": "the index is rebuilding"}}
        if method == "tools/list":
            schemas = {"inputSchema": {"type": "object"}, "outputSchema": OUTPUT_SCHEMA}
            return 200, {"result": {"tools": [{"name": name, **schemas} for name in TOOL_NAMES]}}
        if method == "tools/call" and parameters["name"] in TOOL_NAMES:
            return self.call_tool(parameters["name"], parameters["arguments"])
        return 200, {"error": {"code": -32601, "message": "not found"}}

    def call_tool(self, name, arguments):
        if name == "disconnect":
            return None
        if name == "echo":
            return 200, {"result": json.loads(arguments["result"])}
        if name == "respond":
            return arguments["status"], {"error": {"code": -32603, "message": "failed"}}
        if name == "wait":
            self.waiting.set()
            self.released.wait(120)
        elif name == "release":
            self.released.set()
        else:
            if not arguments.get("immediately"):
                self.waiting.wait(120)
            self.listing_statuses = [arguments["status"]] * arguments["count"]
        return 200, {"result": {"content": [{"type": "text", "text": "released" if name == "wait" else "ok"}]}}

    def serialize_response(self, message):
        response = self.handle_message(message["method"], message.get("params"))
        if response is None:
            return None
        status, fields = response
        return status, json.dumps({"jsonrpc": "2.0", "id": message["id"], **fields})

    def handle_http(self, request):
        message = json.loads(request.body or "{}")
        if "id" not in message:
            return 202, {}, b""
        response = self.serialize_response(message)
        if response is None:
            return None
        status, text = response
        if self.use_sse:
            return status, {"Content-Type": "text/event-stream"}, f"data: {text}\r\n\r\n".encode()
        return status, {"Content-Type": "application/json"}, text.encode()

    def write_response(self, message):
        response = self.serialize_response(message)
        if response is None:
            os._exit(1)
        os.write(sys.stdout.fileno(), f"{response[1]}\n".encode())


if __name__ == "__main__":
    server = RawMcpServer()
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message:
            threading.Thread(target=server.write_response, args=(message,), daemon=True).start()
