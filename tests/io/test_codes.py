import pytest

import distbp

ALIST = "3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n"


@pytest.mark.parametrize("name", ["h.alist", "h.txt", "96.33.964", "h"])
def test_an_alist_may_have_any_name(tmp_path, name):
    (tmp_path / name).write_text(ALIST)
    assert distbp.ldpc.read(tmp_path / name).matrix.toarray().tolist() == [[1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        (6, "1", ":6: column 2 has degree 2, but this line lists 1"),
        (7, "2 1", ":7: column 3 has degree 1, but this line lists 2"),
        (8, "2", ":8: row 1 has degree 2"),
        (5, "0 0", ":5: column 1 has degree 1, but this line lists 0"),
    ],
)
def test_a_list_of_the_wrong_length_is_reported_at_its_line(tmp_path, line, text, message):
    lines = ALIST.splitlines()
    lines[line - 1] = text
    (tmp_path / "h.alist").write_text("\n".join(lines))
    with pytest.raises(distbp.InputError, match=message):
        distbp.ldpc.read(tmp_path / "h.alist")
