"""A mock vendor that calls back after a delay. Usage: python vendor.py [PORT [DELAY_SECONDS]]"""

import json
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RETRY_INTERVAL_SECONDS = 2
jobs: dict[str, dict[str, str]] = {}


def deliver_job(job_id: str, delay_seconds: float) -> None:
    """Post the result to the job's callback URL, and retry after an outage until the job is withdrawn."""
    time.sleep(delay_seconds)
    while job := jobs.get(job_id):
        body = json.dumps({"translation": job["text"].upper()}).encode()
        request = urllib.request.Request(job["callback"], body, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=10) as response:
                print(f"job {job_id}: the callback returned {response.status}", flush=True)
            return
        except urllib.error.HTTPError as error:
            print(f"job {job_id}: the callback returned {error.code}", flush=True)
            if error.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                return
        except OSError as error:
            print(f"job {job_id}: the callback failed: {error}", flush=True)
        time.sleep(RETRY_INTERVAL_SECONDS)


class VendorHandler(BaseHTTPRequestHandler):
    delay_seconds = 12.0

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/notifications":
            print(f"notification: {body['type']} {body['url']}", flush=True)
            self.send_json({})
            return
        job_id = uuid.uuid4().hex[:8]
        jobs[job_id] = body
        threading.Thread(target=deliver_job, args=(job_id, self.delay_seconds), daemon=True).start()
        self.send_json({"id": job_id})

    def do_DELETE(self) -> None:
        jobs.pop(self.path.rpartition("/")[2], None)
        self.send_json({})

    def send_json(self, value: object) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8790
    if len(sys.argv) > 2:
        VendorHandler.delay_seconds = float(sys.argv[2])
    with ThreadingHTTPServer(("127.0.0.1", port), VendorHandler) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
