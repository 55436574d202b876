import numpy as np
import pytest

import distbp
from distbp import gaussian, ldpc, learn, slam


def test_names_stay_text_in_a_terminal_and_a_notebook():
    graph = distbp.FactorGraph()
    graph.add_variables(1, names=["<b>\x1b[2J"], labels=["a&b", "c"])
    graph.add_unary(0, distbp.Table([3, 1]))
    result = distbp.marginals(graph)
    assert str(result).splitlines()[-1] == "<b>\\x1b[2J  a&b: 0.750000  c: 0.250000"
    assert "&lt;b&gt;" in result._repr_html_() and "a&amp;b" in result._repr_html_()


@pytest.mark.parametrize(
    "make",
    [
        lambda: distbp.marginals(distbp.generate.grid((9, 9))),
        lambda: distbp.map_assignment(distbp.generate.grid((9, 9))),
        pytest.param(lambda: gaussian.solve(np.eye(50), np.ones(50)), marks=pytest.mark.slow),
        pytest.param(lambda: slam.optimize(slam.city(50)[0]), marks=pytest.mark.slow),
        pytest.param(
            lambda: learn.em({k: [] for k in range(30)}, np.eye(30, dtype=int)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_results_show_a_line_and_ten_rows(make):
    result = make()
    assert len(repr(result)) < 160 and str(result).splitlines()[-1].startswith("...")
    assert len(str(result).splitlines()) == 13 == result._repr_html_().count("<tr>") + 1


@pytest.mark.slow
def test_other_objects_have_short_descriptions():
    decoded = ldpc.Code([[1, 1, 1]]).decode(np.ones((100, 3)))
    assert repr(decoded) == "Decoded(100 of 100 frames of 3 bits pass their checks)"
    assert repr(distbp.Potts(0.5)) == "Potts(0.5)"
