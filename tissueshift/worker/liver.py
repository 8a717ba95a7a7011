"""The prepared liver that the worker keeps between requests."""

import hashlib
import io
import pickle
from pathlib import Path

from tissueshift.core.mesh import Mesh
from tissueshift.core.outputs import NodeContent
from tissueshift.core.record import ProgressCallback
from tissueshift.liver.parameters import AnatomyParameters
from tissueshift.liver.prepared import PreparedLiver, build_prepared_liver
from tissueshift.liver.resection import describe_resection
from tissueshift.liver.stored import read_prepared, write_prepared
from tissueshift.worker.messages import PrepareLiver


class PreparedLiverCache:
    """Holds one prepared liver. Its key is a digest of the anatomy's content, so any edit invalidates it."""

    def __init__(self, progress: ProgressCallback) -> None:
        self._progress = progress
        self._entry: tuple[bytes, PreparedLiver] | None = None
        self._loaded: PreparedLiver | None = None  # read from a file, and not yet assigned to the scene's nodes

    def get_prepared(self, parameters: AnatomyParameters) -> PreparedLiver:
        """Return the prepared liver of `parameters`, which is computed unless it is the cached one."""
        digest = _compute_anatomy_digest(parameters)
        if not self._entry or self._entry[0] != digest:
            self._progress(0.0, "Preparing the liver")
            self._entry = digest, build_prepared_liver(parameters)
        return self._entry[1]

    def prepare_liver(self, request: PrepareLiver) -> str:
        """Return the response of `request`."""
        if request.is_loaded and self._loaded:
            self._entry, self._loaded = (_compute_anatomy_digest(request.parameters), self._loaded), None
        prepared = self.get_prepared(request.parameters)
        if request.output_path:
            write_prepared(prepared, request.output_path)
        return describe_resection(prepared.resection_volumes) if prepared.anatomy.resection else ""

    def load_anatomy(self, path: Path) -> dict[str, dict[str, NodeContent]]:
        """Read the prepared liver at `path`, and return the response of `LoadPreparedLiver`."""
        self._loaded = read_prepared(path)
        anatomy = self._loaded.anatomy
        return {
            "liver": {"Liver": Mesh(anatomy.liver.vertices, anatomy.liver.cells)},
            **{kind: dict(meshes) for kind, meshes in anatomy.parts.items()},
            **({"features": {"Curves": anatomy.features}} if anatomy.features else {}),
        }


def _compute_anatomy_digest(parameters: AnatomyParameters) -> bytes:
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.fast = True  # without the memo, the bytes do not depend on which objects are shared
    pickler.dump([getattr(parameters, name) for name in AnatomyParameters.get_declarations()])
    return hashlib.sha256(stream.getbuffer()).digest()
