import numpy as np
import onnx
import pytest
from onnx_graphs import normal, parsed
from support import python

from xnpy.cli import main

PORTS = "(int64[batch, steps] ids, float[batch, steps, 3] bias) => (float[batch, steps, 3] y)"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_arguments(*arguments, nodes="rows = Gather(w, ids) y = Add(rows, bias)"):
        onnx.save(parsed(f"{PORTS} {{ {nodes} }}", w=np.arange(900, dtype=np.float32).reshape(300, 3)), "model.onnx")
        return main(["run", "model.onnx", *arguments]), *capsys.readouterr()

    return with_arguments


def test_it_prints_the_inputs_the_outputs_and_a_profile(run):
    status, text, errors = run("--size", "steps=7")
    assert (status, errors) == (0, "")
    assert "ids: int64['batch', 'steps'] is [1, 7], from 1 to 1" in text
    assert "y: float32['batch', 'steps', 3] is [1, 7, 3], from 3." in text
    assert "ms on cpu, compiled" in text and "gather_strided" in text


def test_the_seed_decides_the_floats(run):
    first, again, other = (run("--seed", seed)[1].partition("A call")[0] for seed in "112")
    assert first == again != other


def test_given_inputs_set_the_lengths_of_the_others(run):
    np.save("bias.npy", np.zeros((2, 1, 3)))
    assert "is [2, 1, 3], from 3 to 5" in run("--input", "bias=bias.npy")[1]
    assert "is [2, 1, 3], from 0 to 8" in run("--input", "bias=bias.npy", "--input", "ids=[[0], [2]]")[1]


def test_it_says_when_data_keeps_a_model_from_compiling(run):
    assert "uncompiled" in run(nodes="places = NonZero(bias) y = Cast<to=1>(places)")[1]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--input", "id=[1]"], "one of ['ids', 'bias'], got 'id'"),
        (["--input", "ids=[[1.5]]"], "'ids' must be int64"),
        (["--input", "ids=[[300]]"], "from -300 to 299, got 300"),
        (["--input", "ids=[[1], [1, 2]]"], "a .npy file or a JSON list"),
        (["--input", "ids=objects.npy"], "a .npy file or a JSON list"),
        (["--input", "ids=cut.npy"], "a .npy file or a JSON list"),
        (["--input", "ids=missing.npy"], "No such file"),
        (["--size", "step=3"], "one of the axes ['batch', 'steps']"),
        (["--size", "steps=-3"], "a whole number"),
    ],
)
def test_a_wrong_call(arguments, says, run, tmp_path):
    np.save("objects.npy", np.array([None]))
    np.save("cut.npy", normal(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    status, _, errors = run(*arguments)
    assert status == 2 and says in errors


def test_it_lists_what_is_lacking(run):
    status, text, errors = run(nodes="a = other.Own(bias) y = Det(a)")
    assert (status, text, errors.splitlines()[1:]) == (2, "", ["  Det", "  other.Own"])


def test_without_the_extra_it_says_what_to_install():
    done = python("-c", "import sys; sys.modules['onnx'] = None; from xnpy.cli import main; exit(main(['run', 'a']))")
    assert (done.returncode, done.stderr) == (2, "xnpy: xnpy.onnx needs the onnx package: pip install onnx\n")
