"""The readers of other compilers' circuits."""

import pytest

from sof_jax.compilers import counting
from sof_jax.compilers.circuit_files import read_nnf

# Each says `a -> b`, and leaves a third variable free.
FILES = {
    "sdd": "c made by hand\nsdd 5\nL 1 0 1\nL 2 2 2\nL 3 0 -1\nT 4\nD 0 1 2 1 2 3 4\n",
    "c2d": "nnf 5 4 3\nL 1\nL 2\nA 2 0 1\nL -1\nO 1 2 2 3\n",
    "d4": "o 1 0\no 2 0\nt 3 0\n2 3 1 2 0\n2 3 -1 0\n1 2 0\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, variables=("a", "b", "c")):
        (tmp_path / "circuit").write_bytes(text.encode())
        return read_nnf(tmp_path / "circuit", variables)

    return read


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n")])
def test_each_format_gives_its_models(read, kind, save):
    circuit = read(save(FILES[kind]))
    assert circuit.variables.names == ("a", "b", "c")
    expected = [[a, b, c] for a, b in [(0, 0), (0, 1), (1, 1)] for c in (0, 1)]
    assert sorted(counting.list_models(circuit).tolist()) == expected


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_anywhere_is_refused_with_a_line(read, kind):
    for end in range(len(FILES[kind]) - 1):
        with pytest.raises(ValueError, match=r"circuit: line \d+: "):
            read(FILES[kind][:end])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nnf 3 2 3\nL 1\nL -1\nA 2 0 1\n", "line 4: .* not decomposable.* 'a'"),
        ("nnf 3 2 3\nL 1\nL 2\nO 0 2 0 1\n", "line 4: .* not deterministic"),
        ("nnf 2 1 3\nL 1\nA 1 1\n", "line 3: Node 1 is used before"),
        ("nnf 2 1 3\nL 1\nA 1 -1\n", "line 3: Node -1 is used before"),
        ("nnf 1 0 3\nL 1\nL 2\n", "line 3: .* but more follow"),
        ("nnf 1 0 5\nL 1\n", "line 1: The file has 5 variables, but 3"),
        ("nnf 1 0 3\nO 0 0\n", "unsatisfiable"),
        ("sdd 1\nF 0\n", "unsatisfiable"),
        ("sdd 1\nL 0 0 4\n", "line 2: Literal 4 is not among the 3"),
        ("sdd 1\nL 0 0 one\n", "line 2: Expected whole numbers"),
        ("sdd 2\nT 0\nT 0\n", "line 3: Node 0 is defined twice"),
        ("o 1 0\nf 2 0\n1 2 0\n", "unsatisfiable"),
        ("o 1 0\nt 2 0\n1 2 1 -1 0\n", "line 3: .* not decomposable"),
        ("o 1 0\na 2 0\n1 2 0\n2 1 0\n", "among its own inputs"),
        ("p cnf 3 1\n1 2 0\n", r"line 1: .* use `sof\.read`"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_variables_can_be_a_number(read):
    assert read(FILES["d4"], 4).variables.names == ("x[0]", "x[1]", "x[2]", "x[3]")
