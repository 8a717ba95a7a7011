"""The parameters of motion management: margins, gating windows and the mid-position CT. They need no numpy."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tissueshift.contour import TEMPORAL_NETWORK
from tissueshift.contour.methods import METHODS
from tissueshift.core.errors import InputError
from tissueshift.core.parameters import Kind, Parameters, declare

if TYPE_CHECKING:
    from tissueshift.contour.volume_plan import VolumePlan
    from tissueshift.core.segmentation import Segment

MAX_MARGIN_MM = 50.0


def _declare_margin(default_mm: float | None) -> Any:
    summary = "added around the ITV of each target, rounded up to whole voxels"
    return declare(Kind.NUMBER, summary, default_mm, unit="mm", limits=(0, MAX_MARGIN_MM))


@dataclass(frozen=True, kw_only=True, eq=False)
class VolumeParameters(Parameters):
    """The settings that determine the planning volumes, given the contours on each phase."""

    job = "contour"

    margin_mm: float = _declare_margin(0.0)
    margins: tuple[str, ...] = declare(
        Kind.TEXT,
        "margins in mm by structure and axis: 5,5,8 (LR,AP,SI) for the targets, GTV=5,5,8 or Cord=3 for one structure",
        (),
        metavar="[NAME=]MM",
        is_list=True,
    )
    gates: tuple[str, ...] = declare(
        Kind.TEXT,
        "gating windows, each of which gets ITVs of its own: 30-70%, 80-20%, or phase names as in A,B,C or A..C",
        (),
        flag="--gate",
        metavar="WINDOW",
        is_list=True,
    )

    def plan_volumes(self, segments: Sequence[Segment], phase_names: Iterable[str]) -> VolumePlan:
        """Return `volume_plan.plan_volumes` for these settings, which raises `InputError` if they do not apply."""
        from tissueshift.contour.volume_plan import plan_volumes

        return plan_volumes(segments, phase_names, self.margin_mm, self.margins, self.gates)


@dataclass(frozen=True, kw_only=True, eq=False)
class MotionParameters(VolumeParameters):
    """The motion management settings of `contour map`."""

    mid_position: bool = declare(
        Kind.FLAG, "also compute the CT and the contours at the time-weighted mean position", False
    )

    def check_motion_inputs(self, segments: Sequence[Segment], phase_names: Collection[str], method: str) -> None:
        """Raise `InputError` if these settings do not apply to the structures, the phases or the `method`."""
        self.plan_volumes(segments, phase_names)
        if self.mid_position and len(phase_names) < 2:
            raise InputError("mid_position (--mid-position) needs a 4D-CT; phases (--ct) is a single CT.")
        allowed = [name for name, entry in METHODS.items() if TEMPORAL_NETWORK in entry.networks]
        if self.mid_position and method not in allowed:
            raise InputError(
                f"mid_position (--mid-position) needs the motion between the phases, which method (--method) "
                f"'{method}' does not estimate; use {' or '.join(map(repr, allowed))}."
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class ItvParameters(VolumeParameters):
    """The settings of `contour itv`. Without any margin, or without a window, those of the saved result apply."""

    margin_mm: float | None = _declare_margin(None)  # type: ignore[assignment]
