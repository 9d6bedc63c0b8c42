"""A stand-in for an OpenAI-compatible server, on this machine."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Records each request, and answers it as the server's `answer` says."""

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"authorization": self.headers["Authorization"]})
        reply = self.server.answer(request["messages"][0]["content"])
        if unsupported := [name for name in self.server.unsupported if name in request]:
            status = 400
            body = {"error": {"message": "No.", "param": unsupported[0], "code": "unsupported_parameter"}}
            if unsupported[0] == "skip_special_tokens":  # This is how `transformers serve` says it.
                status = 422
                body = {"detail": f"Unexpected fields in the request: {set(unsupported)}"}
        elif isinstance(reply, int):
            status = reply
            body = {"error": {"message": f"No, {self.headers['Authorization']}"}}
        else:
            status = 200
            message = {"role": "assistant", "content": reply.removesuffix("…")}
            finish_reason = "length" if reply.endswith("…") else "stop"
            body = {"choices": [{"message": message, "finish_reason": finish_reason}]}
            # Each turn has 10 tokens, and one that is continued has only its text.
            is_continued = self.server.continues_answers and request.get("continue_final_message", False)
            body["usage"] = {"prompt_tokens": 10 * len(request["messages"]) - 9 * is_continued}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@contextmanager
def serving(answer):
    """Yield a running server, whose `settings` point a step at it.

    `answer` maps a prompt to an HTTP status or to a reply. A reply that ends in `…` counts as cut off.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        server.unsupported = ()
        server.continues_answers = False
        server.requests = []
        server.settings = {"model": "m", "url": f"http://127.0.0.1:{server.server_port}/v1"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
