"""Option values that are not paths or numbers."""

import numpy as np
import pytest

from tissueshift.cli.main import main
from tissueshift.io.images import write_image
from tissueshift.io.transforms import read_transform


@pytest.fixture
def register_arguments(abdomen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(abdomen.phases["ct_50"], "ct.nrrd")
    return ["register", "ct.nrrd", "ct.nrrd", "--method", "rigid", "--out", "out"]


def test_initial_transform_takes_identity(register_arguments):
    assert main([*register_arguments, "--initial-transform", "identity"]) == 0
    assert np.allclose(read_transform("out/transform.h5").matrix, np.eye(4))


def test_structure_name_as_roi_is_refused_with_the_right_option(register_arguments, capsys):
    assert main([*register_arguments, "--roi", "Liver"]) == 2
    assert "--roi-structures" in capsys.readouterr().err


def test_margin_by_axis_is_refused_with_the_right_option(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["contour", "itv", ".", "--out", "out", "--margin", "5,5,8"])
    assert "to --margins" in capsys.readouterr().err
