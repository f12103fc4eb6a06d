"""R's columns whose attributes change what their cells mean."""

import numpy as np
import pandas as pd
import pytest

import tdformer

rdata = pytest.importorskip("rdata")


def saved(path, cells, **attributes):
    """Save a data frame of four rows whose column `x` has those cells and attributes."""

    def as_r(kind, value, named, converter):
        stored = converter.convert_to_r_attributes({k: np.array(x) for k, x in named.items()})
        build = rdata.conversion.to_r.build_r_object
        return build(kind, value=value, is_object="class" in named, attributes=stored)

    def frame(_, converter):
        kinds = rdata.parser.RObjectType
        own = {name.rstrip("_"): x for name, x in attributes.items()}
        columns = [
            as_r(kinds.REAL, cells, own, converter),
            converter.convert_to_r_object(np.ones(4)),
        ]
        named = {"names": ["x", "reward"], "class": ["data.frame"], "row.names": [*"abcd"]}
        return as_r(kinds.VEC, columns, named, converter)

    rdata.write_rds(
        path := path / "log.rds", pd.DataFrame(), constructor_dict={pd.DataFrame: frame}
    )
    return path


def test_integer64_is_read_as_its_integers(tmp_path):
    integers = np.array([4_300_000_000, -7, 0, 2**60 + 1])
    path = saved(tmp_path, integers.view(np.float64), class_=["integer64"])
    assert tdformer.load(path, state="x", keep="x").columns["x"].tolist() == integers.tolist()


@pytest.mark.parametrize(
    ("cells", "attributes"),
    [
        (np.array([1, -(2**63), 3, 4]).view(np.float64), {"class_": ["integer64"]}),
        (np.array([1.0, -99, 3, 4]), {"class_": ["haven_labelled_spss"], "na_values": [-99.0]}),
        (np.array([1.0, 98, 3, 4]), {"class_": ["haven_labelled_spss"], "na_range": [90.0, 99]}),
    ],
)
def test_a_missing_code_is_an_empty_cell(cells, attributes, tmp_path):
    log = tdformer.load(saved(tmp_path, cells, **attributes), state="x", missing="carry")
    assert log.observations.tolist() == [[1, 0], [1, 1], [3, 0], [4, 0]]


@pytest.mark.parametrize(("width", "names"), [(1, ("x",)), (2, ("x.1", "x.2"))])
def test_a_matrix_column_is_its_columns(width, names, tmp_path):
    matrix = np.arange(4.0 * width).reshape(4, width)
    path = saved(tmp_path, matrix.ravel(order="F"), dim=np.int32(matrix.shape))
    log = tdformer.load(path, state="x")
    assert (log.state_names, log.observations.tolist()) == (names, matrix.tolist())
