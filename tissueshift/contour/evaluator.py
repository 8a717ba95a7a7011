"""Measuring ContourMap on one case, against contours that were drawn on some of the CT phases."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tissueshift.contour.checks import compute_fraction_outside
from tissueshift.contour.evaluation import EVALUATION
from tissueshift.contour.job import ContourResult, run_contour_job
from tissueshift.contour.matching import match_structures
from tissueshift.contour.parameters import ContourParameters
from tissueshift.contour.phases import select_reference_phase
from tissueshift.contour.scores import score_structure
from tissueshift.contour.structure_types import is_trained_organ
from tissueshift.core.errors import InputError
from tissueshift.core.evaluation import GroundTruth, Measurement, measure_run
from tissueshift.core.segmentation import Segment, Segmentation
from tissueshift.io.dicom.contents import Sourced
from tissueshift.io.inputs import InputReader
from tissueshift.io.paths import split_selector
from tissueshift.io.phase_names import match_phase_name

MAX_FRACTION_OUTSIDE_MR = 0.9  # a true structure with more than this outside the MR is not scored


class ContourEvaluator:
    """The `CaseEvaluator` of ContourMap."""

    def __init__(self, reader: InputReader[ContourParameters], truth: GroundTruth) -> None:
        # The row's CT contours and landmarks may be the ground truth itself, so they must not guide the registration.
        self.parameters = replace(reader.read_parameters(), ct_contours=None, landmarks=None, corrections=())
        self.reference = select_reference_phase(self.parameters.phases, self.parameters.reference)
        self.trained_names: list[str] = truth.get("trained", [])
        self._reader, self._truth = reader, truth

    @property
    def anatomy(self) -> np.ndarray:
        return self.parameters.mr.array

    def measure_method(self, method: str, model: Path | None) -> Iterator[Measurement]:
        """Yield the folding of each phase that has true contours, and the overlap scores of each of its structures."""
        result = self._baseline_result if method == EVALUATION.baseline else self._map_contours(method, model)
        yield from measure_run(result.record, len(result.phases))
        for phase, true_segments in self._scored_segments.items():
            mapped = result.phases[phase]
            yield Measurement("folded_percent", 100 * mapped.transform.field.folded_share(), phase=phase)
            for index, true_segment in true_segments.items():
                segment, grids = mapped.contours.segments[index], (mapped.contours.grid, self.parameters.mr.grid)
                scores = score_structure(segment, true_segment, *grids, mapped.transform)["overlap"]
                scores["folded_percent"] = 100 * scores.pop("folded_share")
                if scores["hd95_mm"] is None:
                    scores.update(hd95_mm=np.inf, dice=0.0)
                is_trained = segment.name in self.trained_names or any(
                    map(is_trained_organ, (segment.name, true_segment.name))
                )
                for measure, value in scores.items():
                    yield Measurement(measure, value, segment.name, "trained" if is_trained else "other", phase)

    @cached_property
    def true_contours(self) -> dict[str, Segmentation]:
        """The contours of the column 'true_contours', by phase name."""
        contours_by_phase = {}
        for path in self._truth["true_contours"]:
            if (phase := self._find_phase(path)) in contours_by_phase:
                raise InputError(f"'true_contours' has two files for the phase {phase}; give one file per phase.")
            contours_by_phase[phase] = self._read_contours(path, phase).content
        return contours_by_phase

    @cached_property
    def _baseline_result(self) -> ContourResult:
        return self._map_contours(EVALUATION.baseline, None)

    @cached_property
    def _scored_segments(self) -> dict[str, dict[int, Segment]]:
        """By phase, the true structures that the MR also shows, keyed by the index of the MR's structure."""
        parameters, segments_by_phase = self.parameters, {}
        for phase, contours in self.true_contours.items():
            to_mr = self._baseline_result.phases[phase].transform.to_moving
            grid = parameters.phases[phase].grid
            matches = match_structures(parameters.contours, contours, grid, parameters.pair, parameters.contoured_name)
            segments_by_phase[phase] = {
                index: segment
                for index, segment in matches.items()
                if compute_fraction_outside(parameters.mr.grid, to_mr(segment.interior_points))
                < MAX_FRACTION_OUTSIDE_MR
            }
        return segments_by_phase

    def _map_contours(self, method: str, model: Path | None) -> ContourResult:
        return run_contour_job(replace(self.parameters, method=method, model=model))

    def _read_contours(self, path: Path, phase: str) -> Sourced[Segmentation]:
        contours = self._reader.read_contours(path, self._reader.get_scan("phases", phase))
        assert contours
        return contours

    def _find_phase(self, path: Path) -> str:
        """Return the phase whose DICOM series `path` refers to, or else the one in its name or its directory's."""
        phase_sources = self.parameters.provenance.phase_sources
        if phase_sources and (source := self._read_contours(path, self.reference).source):
            referenced = [name for name, ct in phase_sources.items() if ct.series_uid == source.drawn_on]
            if len(referenced) == 1:
                return referenced[0]
        location, names = split_selector(path)[0], list(self.parameters.phases)
        if phase := match_phase_name(names, location.name, location.parent.name):
            return phase
        raise InputError(
            f"{path} ('true_contours') does not identify its phase; name it after one of {', '.join(names)}."
        )
