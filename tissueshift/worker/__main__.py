"""The worker process, which keeps Slicer responsive and isolates it from crashes.

Its argument is a private directory. For each line on standard input, it reads the request file there and writes the
response file. It reports its process ID, its progress and the end of each request as JSON lines on standard output, and
exits when standard input is closed.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from tissueshift.core.errors import InputError
from tissueshift.io import configure_file_libraries
from tissueshift.worker.messages import REQUEST_FILE, RESPONSE_FILE, read_message, write_message


def serve_requests(directory: Path) -> None:
    event_stream = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a library's output cannot corrupt the events

    def send_event(**event: object) -> None:
        print(json.dumps(event), file=event_stream, flush=True)

    send_event(pid=os.getpid())
    # Importing torch takes seconds, during which the panel can already terminate this process by its ID.
    from tissueshift.worker.handler import RequestHandler

    configure_file_libraries()
    handler = RequestHandler(lambda fraction, message: send_event(progress=(fraction, message)))
    for _ in sys.stdin:
        try:
            write_message(handler.handle_request(read_message(directory / REQUEST_FILE)), directory / RESPONSE_FILE)
        except InputError as error:
            send_event(error=str(error))
        except Exception as error:
            traceback.print_exc()
            send_event(error=f"The computation failed ({type(error).__name__}: {error}); see Slicer's error log.")
        else:
            send_event(done=True)


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]))
