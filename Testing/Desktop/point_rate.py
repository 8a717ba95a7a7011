"""Measures how soon LiverResidual shows points that are appended to its surface list at 10 Hz."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import numpy as np
import qt
import slicer
from gui_driver import load_sample, process_events, run_job, run_steps, wait_until_idle

POINT_COUNT, INTERVAL_SECONDS = 60, 0.1


def measure_delays(case, panel):
    """A delay runs from when the point was due, so it includes any time for which Slicer was blocked."""
    surface, view = panel.ui.surfaceSelector.currentNode(), slicer.app.layoutManager().threeDWidget(0).threeDView()
    positions = slicer.util.arrayFromMarkupsControlPoints(surface)[:POINT_COUNT] + 0.3
    model, first_index = panel.nodes["points"], surface.GetNumberOfControlPoints()
    fitted_count, delays_seconds, shown_counts = model.GetMesh().GetNumberOfPoints(), [], set()
    timer, event_loop = qt.QTimer(), qt.QEventLoop()
    start_seconds, cpu_seconds = time.perf_counter(), time.process_time()

    def append_due_point():
        index = surface.GetNumberOfControlPoints() - first_index
        if index < POINT_COUNT and time.perf_counter() - start_seconds >= index * INTERVAL_SECONDS:
            surface.AddControlPoint(positions[index])

    def on_rendered(*_event):
        shown_counts.add(count := model.GetMesh().GetNumberOfPoints() - fitted_count)
        elapsed_seconds = time.perf_counter() - start_seconds
        delays_seconds.extend(elapsed_seconds - index * INTERVAL_SECONDS for index in range(len(delays_seconds), count))
        if count == POINT_COUNT:
            event_loop.quit()

    tag = view.renderWindow().AddObserver("EndEvent", on_rendered)
    timer.connect("timeout()", append_due_point)
    timer.start(20)
    qt.QTimer.singleShot(120_000, event_loop.quit)
    event_loop.exec_()
    timer.stop()
    view.renderWindow().RemoveObserver(tag)
    print(
        f"{case}: median delay {np.median(delays_seconds):.2f} s, last point {delays_seconds[POINT_COUNT - 1]:.2f} s, "
        f"{len(shown_counts - {0})} updates shown, {time.process_time() - cpu_seconds:.1f} s of Slicer's CPU time",
        flush=True,
    )
    wait_until_idle(panel)


def time_points():
    panel = load_sample("LiverResidual")
    run_job(panel)
    process_events(1)
    measure_delays("With the moved CT", panel)
    panel.ui.ctSelector.setCurrentNode(None)
    process_events(1)
    measure_delays("In the 3D view alone", panel)


run_steps(time_points)
