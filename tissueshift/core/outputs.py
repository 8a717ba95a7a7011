"""The types in which a job describes its result: files, scene nodes and tables. Writers only store them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tissueshift
from tissueshift.core.image import Image
from tissueshift.core.mesh import Mesh
from tissueshift.core.parameters import JobParameters
from tissueshift.core.points import Points
from tissueshift.core.record import Record
from tissueshift.core.segmentation import Colour, Segmentation

if TYPE_CHECKING:
    from tissueshift.core.transform import Transform

type Rows = list[dict[str, Any]]


class JobResult:
    """The base of every job's result, which is a frozen dataclass with at least the fields below."""

    if TYPE_CHECKING:

        @property
        def record(self) -> Record: ...

        @property
        def parameters(self) -> JobParameters: ...

    def save(self, output_directory: Path | str, replace: bool = False) -> None:
        """Write the files that the job's command writes to `output_directory`, completely or not at all.

        An earlier result there raises `InputError` unless `replace` is true.
        """
        # The report package depends on the jobs, so it is reached through the lazy public API.
        tissueshift.save_result(self, output_directory, replace)


@dataclass(frozen=True)
class FileOutput:
    """One file of a result. The content's type selects the writer; a function is called with the full path."""

    path: str  # relative to the output directory, with forward slashes
    content: Image | Mesh | Points | Segmentation | Transform | Rows | Callable[[Path], None]


@dataclass(frozen=True)
class Frames:
    """The content of a sequence node, by index value."""

    frames: dict[str, Image] | dict[str, Segmentation]
    index: tuple[str, str, str] = ("phase", "", "text")  # its name, unit and type


# A string is the text of a text node. Bytes are a transform.h5, which a process without torch can hold.
type NodeContent = Image | Mesh | Points | Segmentation | Frames | Rows | Transform | bytes | str


@dataclass(frozen=True)
class NodeOutput:
    """One scene node of a result, and its initial display settings."""

    name: str
    content: NodeContent
    visible: bool = True
    colour: Colour | None = None
    opacity: float = 1.0
    scalars: tuple[str, str, tuple[float, float] | None] | None = None  # point data, colour node ID, range
    label_name: str = ""  # of the value 1 of a binary label map, which also needs `colour`


@dataclass
class SceneUpdate:
    """All the scene nodes of a result."""

    name: str  # of the result, which its folder and its report are named after
    record: Record
    nodes: dict[str, NodeOutput] = field(default_factory=dict)  # by role; saved scenes store the roles
    summary: str = ""
    is_complete: bool = True  # false for a live update, which holds only the nodes that are quick to compute
