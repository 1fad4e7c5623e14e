"""Every error fits on a screen, and keeps its place, its cause and its hint."""

import pytest

import blobflow as bf
from blobflow.proto.errors import listed, raise_all
from support.nets import net, op
from support.paddle import Program


def on_a_screen(error):
    text = f"error: {error}"
    assert len(text) < 2000 and len(text.splitlines()) <= 24
    return text


@pytest.mark.parametrize("filler", ["x" * 100_000, "x\n" * 5000, "\0" * 1000, ("x" * 900 + "\n") * 9], ids=range(4))
@pytest.mark.parametrize("details", [0, 3, 500])
def test_any_text_is_cut_to_a_screen(filler, details):
    error = bf.DataError(f"the cause {filler}", "the hint")
    error.place, error.details = "the place", [filler] * details
    text = on_a_screen(error)
    assert text.startswith("error: the place: the cause") and text.endswith("hint: the hint") and " more " in text
    on_a_screen(bf.NetWarning(filler))


def test_a_text_that_fits_is_left_whole():
    assert str(bf.DataError("x" * 1500, "why")) == "x" * 1500 + "\n  hint: why"


def test_a_long_name_does_not_hide_the_cause():
    with bf.Workspace() as ws, pytest.raises(bf.NetError) as raised:
        ws.run(net(op("Relu", "x" * 9999, "y")))
    assert "op 0 (Relu)" in on_a_screen(raised.value) and "does not exist" in str(raised.value)


@pytest.mark.parametrize("count", [2, 12, 60, 300])
@pytest.mark.parametrize("length", [1, 5000])
def test_many_mistakes_are_named_or_counted(count, length):
    errors = [bf.NetError(f"mistake {i} " + "x" * length, "a hint") for i in range(count)]
    with pytest.raises(bf.NetError) as raised:
        raise_all(errors)
    text = on_a_screen(raised.value)
    named = text.count("mistake ")
    assert raised.value.errors == errors and "hint: a hint" in text
    assert named == count or text.endswith(f"and {count - named} more")
    assert named >= min(count, 12 if length == 1 else 2)


def test_a_long_list_is_counted():
    assert (listed("ab"), listed(range(2000), 2)) == ("a, b", "0, 1 and 1,998 more")


def test_what_a_paddle_model_lacks_is_grouped_by_type(tmp_path):
    program = Program().feed("x", [2])
    for i in range(300):
        program.op("conjugate_linear", "X=x", f"Y=a{i}").op("relu", "X=x", f"Out=b{i}", Scale_out=i + 2.0)
        program.op(f"novel_{i}", "X=x", f"Out=c{i}").op("tanh", "X=x", f"Out=d{i}", **{f"novel_{i}": 1})
    with pytest.raises(bf.NetError) as raised:
        bf.load(program.save(tmp_path, "b0"))
    _, missing, relu, tanh, _ = on_a_screen(raised.value).splitlines()
    assert missing.startswith("  conjugate_linear (300 times), novel_0, ") and missing.endswith(" and 261 more")
    assert relu == "  relu (300 times) with Scale_out=2.0" and tanh.endswith("novel_3=1 and 296 more")
