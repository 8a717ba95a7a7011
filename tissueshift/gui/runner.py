"""Schedules a panel's job: on a click, and again whenever its live parameters change."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from slicer.i18n import tr as _

from tissueshift.core.errors import InputError
from tissueshift.core.outputs import SceneUpdate
from tissueshift.gui.widgets import create_timer
from tissueshift.gui.worker import Callbacks, WorkerProcess
from tissueshift.worker.messages import Request, RunJob, UpdateJob

DEBOUNCE_MS = 400


@dataclass(frozen=True)
class JobInputs:
    """How the runner reads a panel. The first two functions may raise `InputError`."""

    create_request: Callable[[], RunJob]
    read_live_values: Callable[[], Mapping[str, object]]
    get_stamp: Callable[[], object]  # changes with any parameter that is not live
    is_collecting: Callable[[], bool]  # whether more points are on their way, so that a complete update must wait


class JobRunner:
    """A change of a live parameter causes a partial update at once, and a debounced complete one."""

    def __init__(self, inputs: JobInputs, callbacks: Callbacks) -> None:
        self.worker, self._inputs, self._callbacks = WorkerProcess(), inputs, callbacks
        self.is_foreground = False  # whether the user started the current request and is waiting for it
        self._session_stamp: object = None
        self._submitted_values: bytes | str = b""
        self.is_partial = False  # whether the last update lacked the nodes that are slow to compute
        self._debounce_timer = create_timer(DEBOUNCE_MS, self._complete_update)

    @property
    def is_busy(self) -> bool:
        return self.worker.is_busy or self._debounce_timer.isActive()

    def run_job(self) -> None:
        """Run the job in a new session. It waits for a pending update, so that the worker keeps its cache."""
        self._debounce_timer.stop()
        self.is_foreground, self._session_stamp = True, None
        if self.worker.is_busy:
            self.worker.replace_callbacks(
                Callbacks(self._callbacks.on_progress, lambda _update: self.run_job(), lambda _reason: self.run_job())
            )
        else:
            self._submit_job(allow_partial=False)

    def run_request(self, request: Request, on_done: Callable[[Any], None]) -> None:
        """Run a request other than the job in the foreground, and pass its response to `on_done`."""

        def on_response(response: Any) -> None:
            self.is_foreground = False
            on_done(response)

        self.cancel_request()
        self.is_foreground, self._session_stamp = True, None
        self.worker.submit_request(request, Callbacks(self._callbacks.on_progress, on_response, self._on_failed))

    def update_job(self) -> None:
        """Request a partial update if the live values have changed and the worker is idle."""
        if not self.worker.is_busy and self.have_live_values_changed():
            self._submit_job(allow_partial=True)

    def accept_live_values(self) -> None:
        """Treat the current live values as those of the result."""
        self._submitted_values = self._serialize_live_values()

    def have_live_values_changed(self) -> bool:
        return self._serialize_live_values() != self._submitted_values

    def cancel_request(self) -> None:
        self._debounce_timer.stop()
        self.is_foreground = self.is_partial = False
        if self.worker.is_busy:
            self.worker.terminate()

    def _complete_update(self) -> None:
        if self.is_partial and self._inputs.is_collecting():
            self._debounce_timer.start()
        elif self.is_partial and not self.worker.is_busy and self._inputs.get_stamp() == self._session_stamp:
            self._submit_job(allow_partial=False)

    def _serialize_live_values(self) -> bytes | str:
        """Return the pickled live values, or the message that says why they cannot be read."""
        try:
            return pickle.dumps(self._inputs.read_live_values())
        except InputError as error:
            return str(error)

    def _submit_job(self, allow_partial: bool) -> None:
        self.accept_live_values()
        try:
            if isinstance(self._submitted_values, str):
                raise InputError(self._submitted_values)
            stamp = self._inputs.get_stamp()
            request: Request
            if self.worker.has_session and stamp == self._session_stamp:
                request = UpdateJob(pickle.loads(self._submitted_values), allow_partial)
            else:
                request = replace(self._inputs.create_request(), allow_partial=allow_partial)
            self.worker.submit_request(request, Callbacks(self._callbacks.on_progress, self._on_done, self._on_failed))
            self._session_stamp = stamp
        except InputError as error:
            self._on_failed(str(error))
        except Exception as error:
            self._on_failed(str(error))
            raise  # Slicer's error log keeps the traceback

    def _on_done(self, update: SceneUpdate) -> None:
        if self._inputs.get_stamp() != self._session_stamp:
            self._on_failed(_("The inputs were changed during the computation; run it again."))
            return
        self.is_partial = not update.is_complete
        if self.is_partial:
            self._debounce_timer.start()
        else:
            self._debounce_timer.stop()
        try:
            self._callbacks.on_done(update)
        except Exception as error:
            self._on_failed(str(error))
            raise

    def _on_failed(self, reason: str) -> None:
        self.is_partial = False
        self._debounce_timer.stop()
        self._callbacks.on_failed(reason)
