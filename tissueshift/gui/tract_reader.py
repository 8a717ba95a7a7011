"""Lets Slicer's Add Data dialog read TrackVis and MRtrix streamlines, as models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _
from vtkmodules.vtkCommonCore import vtkCommand

from tissueshift.core.errors import InputError
from tissueshift.core.mesh import Mesh
from tissueshift.gui.requirements import require_package
from tissueshift.io.mesh_cells import connect_lines
from tissueshift.io.paths import get_file_stem, has_suffix
from tissueshift.io.tracts import TRACT_SUFFIXES, read_tract_file
from tissueshift.scene.writing import add_node

CONFIDENCE = 0.52  # above the volume reader's 0.5 for any file, and below that of an extension's reader for the suffix
TRACT_COLOUR = (0.2, 0.8, 1.0)


class TractFileReader:
    """Slicer calls these methods. It registers a reader that a module's file names MODULEFileReader."""

    def __init__(self, parent: Any) -> None:
        self.parent = parent

    def description(self) -> str:
        return str(_("Streamlines"))

    def fileType(self) -> str:
        return "TissueShiftTractFile"

    def extensions(self) -> list[str]:
        return [f"{self.description()} (*{suffix})" for suffix in TRACT_SUFFIXES]

    def canLoadFileConfidence(self, filePath: str) -> float:
        return CONFIDENCE if has_suffix(Path(filePath), *TRACT_SUFFIXES) else 0.0

    def load(self, properties: Mapping[str, Any]) -> bool:
        path = Path(properties["fileName"])
        try:
            require_package("nibabel", ">=5")
            tract = read_tract_file(path)
        except InputError as error:
            self.parent.userMessages().AddMessage(vtkCommand.ErrorEvent, str(error))
            return False
        lines = connect_lines(np.array([len(line) for line in tract.parsed.streamlines]))
        node = add_node(slicer.mrmlScene, Mesh(tract.positions, lines), properties.get("name") or get_file_stem(path))
        node.GetDisplayNode().SetColor(TRACT_COLOUR)
        node.GetDisplayNode().LightingOff()  # lines have no normals
        self.parent.loadedNodes = [node.GetID()]
        return True
