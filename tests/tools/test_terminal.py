"""What a newcomer sees: tables on a narrow terminal, and the answers to arguments in the wrong place."""

import numpy as np
import pytest
from PIL import Image

import blobflow as bf
from blobflow.tools.output.tables import aligned
from blobflow.tools.run.score.printing import PrintedResults
from support import images
from support.command import blobflow  # noqa: F401
from support.nets import net, op


def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)


@pytest.mark.parametrize("words", [["ops", "Conv"], ["ops", "pool"], ["check", "a.pbtxt"]])
def test_a_terminal_gets_the_same_words_within_its_width(words, blobflow, monkeypatch):  # noqa: F811
    bf.write_db({"image": np.zeros((2, 3, 32, 32), np.uint8), "a_long_name_for_a_label": [1, 2]}, "a.minidb")
    reading = bf.Net()
    reading.read("a.minidb")
    bf.save_net(reading, "a.pbtxt")
    piped = blobflow(*words)[1]
    narrow(monkeypatch)
    shown = blobflow(*words)[1]
    assert max(map(len, piped.splitlines())) > 80 >= max(map(len, shown.splitlines()))
    assert shown.split() == piped.split()


def test_inspect_drops_columns_for_a_terminal_only(blobflow, monkeypatch):  # noqa: F811
    arguments = ["inspect", net(op("Conv", "x w", "y", kernel=3)), "--shape", "x=8,3,32,32", "--shape", "w=4,3,3,3"]
    assert "device" in blobflow(*arguments)[1]
    narrow(monkeypatch)
    shown = blobflow(*arguments)[1]
    assert max(map(len, shown.splitlines())) <= 80 and "(8, 4, 30, 30)" in shown and "777,600" in shown


def test_scores_too_wide_for_a_table_get_a_line_for_each_rank(capsys, monkeypatch):
    narrow(monkeypatch)
    columns = {"source": np.array([b"a.jpg"], object), "label": np.array([7])}
    for rank in (1, 2):
        name = np.array([f"kind {rank} " + "of thing " * 4], object)
        columns |= {
            f"class_{rank}": np.array([rank * 9]),
            f"name_{rank}": name,
            f"score_{rank}": np.array([0.5 / rank]),
        }
    printed = PrintedResults(False)
    printed.add_rows(columns)
    printed.finish()
    lines = [line.split()[:5] for line in capsys.readouterr().out.splitlines()]
    assert lines == [["a.jpg"], ["label:", "7"], ["1.", "0.5", "9", "kind", "1"], ["2.", "0.25", "18", "kind", "2"]]


def test_wide_characters_keep_the_columns():
    assert aligned([("写真", "a"), ("abcde", "b")]) == ["写真   a", "abcde  b"]


def test_check_finds_a_misspelt_output(blobflow):  # noqa: F811
    made = net(op("ConstantFill", "", "ones", shape=[1]))
    made.external_output.append("oness")
    status, _, errors = blobflow("check", made)
    assert status == 1 and 'lists "oness"' in errors and 'did you mean "ones"' in errors


def test_data_in_the_place_of_a_net_is_called_data(blobflow, tmp_path):  # noqa: F811
    bf.write_db({"x": [1, 2]}, "a.lmdb")
    (tmp_path / "a.jpg").write_bytes(images.encoded(images.picture(0)))
    for words in (["check", "a.lmdb"], ["run", "a.jpg"], ["inspect", "a.lmdb"]):
        status, _, errors = blobflow(*words)
        assert status == 1 and "is not a net" in errors
    with pytest.raises(bf.DataError, match="open a data set with CreateDB"):
        bf.load("a.lmdb")


def test_a_glob_that_the_shell_has_expanded(blobflow):  # noqa: F811
    for line in ("db info a.tar b.tar", "db convert a.tar b.tar c.lmdb", "run . --data a.jpg b.jpg"):
        status, _, errors = blobflow(*line.split())
        assert status == 2 and "glob in quotes" in errors


def test_small_floats_are_not_drawn_black(blobflow):  # noqa: F811
    np.save("a.npy", np.random.default_rng(0).uniform(0, 2, (1, 3, 40, 40)).astype(np.float32))
    status, _, errors = blobflow("db", "preview", "a.npy", "-o", "a.png")
    assert status == 0 and "drawn as white" in errors
    assert np.asarray(Image.open("a.png"))[20:60, 20:60].mean() > 100


@pytest.mark.parametrize("line", ["db info", "db head", "db verify", "db convert", "db preview", "run m --data"])
def test_tab_completes_the_path_of_a_data_set(blobflow, monkeypatch, line):  # noqa: F811
    monkeypatch.setenv("_BLOBFLOW_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"blobflow {line} ph")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split()) + 1))
    assert blobflow()[1].split() == ["file,ph"]
