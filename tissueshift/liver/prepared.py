"""Preparation of a liver: all the computation that does not depend on the intraoperative points."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tissueshift.core.errors import InputError
from tissueshift.core.mesh import Mesh
from tissueshift.core.parameters import document_parameters
from tissueshift.core.points import Points
from tissueshift.liver.anatomy import (
    StructureSamples,
    extract_liver_surfaces,
    extract_named_surfaces,
    extract_surface,
    sample_structures,
)
from tissueshift.liver.clearances import Clearances
from tissueshift.liver.inputs import build_resection_surface, check_liver, check_parts
from tissueshift.liver.libr import LibrSolver
from tissueshift.liver.matching import PointMatcher
from tissueshift.liver.parameters import AnatomyParameters
from tissueshift.liver.resection import ResectionVolumes, compute_resection_volumes
from tissueshift.liver.residual import GraphBuilder
from tissueshift.liver.shape import ElasticBasis, LiverShape, build_liver_shape, compute_elastic_basis
from tissueshift.mechanics.embedding import Embedding, embed_points
from tissueshift.mechanics.geometry import signed_volumes


@dataclass(frozen=True, eq=False)
class LiverAnatomy:
    """The preoperative anatomy, in LPS mm."""

    liver: Mesh  # triangles or tetrahedra
    vessels: dict[str, Mesh]  # triangles, by name
    tumours: dict[str, Mesh]  # triangles, by name
    features: Points | None  # along curves on the surface, each point named after its curve
    resection: Mesh | None  # triangles

    @cached_property
    def surface(self) -> Mesh:
        """The liver's triangle surface."""
        return extract_surface(self.liver)

    @property
    def parts(self) -> dict[str, dict[str, Mesh]]:
        """The meshes by name, under those of the keys "tumours", "vessels" and "resection" that have any."""
        resection = {"Resection": self.resection} if self.resection else {}
        groups = {"tumours": self.tumours, "vessels": self.vessels, "resection": resection}
        return {kind: meshes for kind, meshes in groups.items() if meshes}

    def transform_parts(self, transform_points: Callable[[np.ndarray], np.ndarray]) -> dict[str, dict[str, Mesh]]:
        """Return `parts` with `transform_points` applied to the vertices (n, 3) of each mesh."""
        return {
            kind: {name: Mesh(transform_points(mesh.vertices), mesh.cells) for name, mesh in meshes.items()}
            for kind, meshes in self.parts.items()
        }


@dataclass(frozen=True, eq=False)
class PreparedLiver:
    """A meshed liver with its elastic modes. The derived data are computed on first use and cached."""

    anatomy: LiverAnatomy
    shape: LiverShape
    basis: ElasticBasis
    _solvers: dict[torch.device, LibrSolver] = field(default_factory=dict)

    @property
    def volume_mesh(self) -> Mesh:
        """The tetrahedra of a result: the input's if it has any, and otherwise those of `shape`."""
        return self.anatomy.liver if self.anatomy.liver.is_volume else self.shape.mesh

    @cached_property
    def embedding(self) -> Embedding:
        """The embedding of the vertices of `volume_mesh` in `shape.mesh`."""
        return embed_points(self.volume_mesh.vertices, self.shape.mesh)

    @cached_property
    def element_volumes(self) -> np.ndarray:
        """The signed volume in mm³ of each element of `volume_mesh`."""
        return signed_volumes(self.volume_mesh)

    @cached_property
    def structures(self) -> StructureSamples:
        return sample_structures(self.shape.mesh, self.anatomy.vessels, self.anatomy.features)

    @cached_property
    def graph_builder(self) -> GraphBuilder:
        return GraphBuilder(self.shape)

    @cached_property
    def clearances(self) -> Clearances:
        anatomy = self.anatomy
        return Clearances(self.shape, anatomy.surface, anatomy.tumours, anatomy.vessels, anatomy.resection)

    @cached_property
    def resection_volumes(self) -> ResectionVolumes | None:
        """The volumes on the two sides of the planned cut, if there is one that divides the liver."""
        anatomy = self.anatomy
        if not anatomy.resection:
            return None
        return compute_resection_volumes(anatomy.surface, anatomy.resection, anatomy.tumours.values())

    def get_solver(self, device: torch.device) -> LibrSolver:
        """Return the LIBR solver on `device`, which the first call creates."""
        if device not in self._solvers:
            matcher = PointMatcher(self.shape, self.structures, device)
            self._solvers[device] = LibrSolver(self.shape, self.basis, matcher, device)
        return self._solvers[device]

    def precompute(self) -> PreparedLiver:
        """Fill the caches, so that the first registration is as fast as the later ones. Return `self`."""
        _ = self.embedding, self.element_volumes, self.graph_builder, self.clearances, self.shape.nearest_sample_map
        _ = self.resection_volumes
        self.get_solver(torch.device("cpu"))
        return self


@document_parameters(AnatomyParameters)
def prepare_liver(liver: object, **options: Any) -> PreparedLiver:
    """Mesh `liver` and compute all that does not depend on the intraoperative points."""
    from tissueshift.io.inputs import read_parameters  # the job itself needs no file library

    return build_prepared_liver(read_parameters(AnatomyParameters, {"liver": liver, **options}))


def build_prepared_liver(parameters: AnatomyParameters) -> PreparedLiver:
    """Prepare `parameters.liver`, or return it if it is prepared already."""
    liver, segment = parameters.liver, parameters.segment
    if isinstance(liver, PreparedLiver):
        for name in ("segment", "vessels", "tumours", "features", "resection"):
            if getattr(parameters, name):
                raise InputError(
                    f"{name} (--{name}) cannot be given with a liver that is prepared already; "
                    "give it when you prepare the liver."
                )
        return liver
    vessels, tumours = (
        extract_named_surfaces([(name or default_name, part) for name, part in parts])
        for parts, default_name in ((parameters.vessels, "Vessels"), (parameters.tumours, "Tumour"))
    )
    if not isinstance(liver, Mesh):
        liver, segmented_vessels, segmented_tumours = extract_liver_surfaces(liver, segment)
        vessels, tumours = vessels or segmented_vessels, tumours or segmented_tumours
    elif segment is not None:
        raise InputError(f"segment (--segment) is '{segment}', but the liver is a model without segments; omit it.")
    check_liver(liver)
    liver = Mesh(np.asarray(liver.vertices, float), liver.cells, liver.point_data)
    resection = build_resection_surface(parameters.resection, liver)
    anatomy = LiverAnatomy(liver, vessels, tumours, parameters.features or None, resection)
    shape = build_liver_shape(anatomy.surface)
    check_parts(shape, vessels, tumours, anatomy.features)
    return PreparedLiver(anatomy, shape, compute_elastic_basis(shape)).precompute()
