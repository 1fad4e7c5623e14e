import os

import pytest

import blobflow as bf
from blobflow.proto.files import write_whole
from blobflow.proto.io import load_net_or_plan
from support.conformance import DATA

TEXT = 'name: "сеть é"\nop {\n  type: "Relu"\n  input: "inputs"  # outputs\n  output: "写真"\n}\n'


def test_caffe2s_binary_nets_come_out_byte_for_byte():
    for path in (DATA / "data").glob("*/*.pb"):
        assert load_net_or_plan(path).SerializeToString() == path.read_bytes()


def test_text_and_binary_plans_agree():
    for path in (DATA / "data").glob("*/plan.pb"):
        assert (
            bf.load_plan(path)
            == bf.load_plan(path.with_suffix(".pbtxt"))
            == load_net_or_plan(path.with_suffix(".pbtxt"))
        )
        for plan in (path, path.with_suffix(".pbtxt")):
            with pytest.raises(bf.NetError, match="holds a plan, not a net"):
                bf.load_net(plan)


@pytest.mark.parametrize(
    "saved",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), "# about\r" + TEXT.replace("\n", "\r"), "\n\t" + TEXT.strip()],
)
@pytest.mark.parametrize("suffix", [".pbtxt", ".pb"])
def test_text_as_people_save_it_survives_a_round_trip(tmp_path, saved, suffix):
    net = bf.load_net(saved.encode())
    assert (net.name, net.op[0].input, net.op[0].output) == ("сеть é", ["inputs"], ["写真"])
    bf.save_net(net, tmp_path / f"net{suffix}")
    assert bf.load_net(tmp_path / f"net{suffix}") == net


def test_older_spellings():
    old = b"""net_type: "dag" device_option { device_type: CUDA cuda_gpu_id: 2 }
        operators { inputs: "x" outputs: "y" uuid: 5 args { name: "s" s: "device_type: CPU" } }"""
    new = b"""type: "dag" device_option { device_type: 1 device_id: 2 }
        op { input: "x" output: "y" arg { name: "s" s: "device_type: CPU" } }"""
    assert bf.load_net(old) == bf.load_net(new)
    plan = bf.load_plan(b'networks { name: "a" } execution_steps { substeps { networks: "a" iterations: 3 } }')
    assert plan.execution_step[0].substep[0].num_iter == 3


@pytest.mark.parametrize(
    "data, cause",
    [
        (TEXT.replace("input", "inptu", 1).encode(), 'line 4: syntax error: .*"inptu"(?s:.*)did you mean "input"'),
        (TEXT.replace('"Relu"', "Relu").encode(), "line 3: syntax error"),
        (TEXT[:-2].encode(), 'line 5: syntax error: Expected "}"'),
        (b"var { field { dtype: FLOAT32 } }", 'did you mean "FLOAT'),
        (TEXT.encode("utf-16"), "not UTF-16"),
        ('\nname: "é"'.encode("latin-1"), "line 2: the text is not UTF-8"),
        (bf.load_net(TEXT.encode()).SerializeToString()[:-2], "neither a whole binary NetDef"),
        (b"op { arg { n { " * 2000, "nested too deeply"),
    ],
    ids=["field", "quotes", "brace", "enum", "utf-16", "latin-1", "cut", "deep"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, cause):
    (tmp_path / "bad.pbtxt").write_bytes(data)
    with pytest.raises(bf.NetError, match=f"(?s)bad.pbtxt.*{cause}"):
        bf.load_net(tmp_path / "bad.pbtxt")


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "kept").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), write_whole(tmp_path / "kept") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["kept"] and (tmp_path / "kept").read_text() == "earlier"
    with pytest.raises(bf.DataError, match="cannot write .*absent"):
        bf.save_net(bf.NetDef(), tmp_path / "absent" / "net.pb")


def test_a_stray_control_character_is_named():
    with pytest.raises(bf.NetError, match=r"control character '.x1b' of its line 2"):
        bf.load_net(b'name: "pasted"\n# \x1b[32mfrom a terminal\n')


def test_a_net_that_holds_only_names_comes_back(tmp_path):
    nets = [bf.NetDef(name="é" * (size // 2) + "n" * (size % 2)) for size in range(140)]
    for net in [*nets, bf.NetDef(name="the first", external_input=["x" * 40]), bf.NetDef(name="#" * 9)]:
        for name in ("a.pb", "a.pbtxt"):
            bf.save_net(net, tmp_path / name)
            assert bf.load_net(tmp_path / name) == net
    bf.save_net(bf.NetDef(), tmp_path / "a.pb")
    assert not bf.load_net(tmp_path / "a.pb").op


def test_text_that_would_parse_as_one_binary_name_is_text():
    data = b'\nop { type: "Relu" }'.ljust(2 + ord("o"))
    assert bf.NetDef.FromString(data).name and bf.load_net(data).op[0].type == "Relu"


@pytest.mark.parametrize("load", [bf.load_net, bf.load_plan, load_net_or_plan])
def test_a_file_with_nothing_in_it_is_refused(load):
    for data, message in ((b"", "is empty"), (b"\xef\xbb\xbf\r\n", "is empty"), (b"# op {}\n", "nothing but comments")):
        with pytest.raises(bf.NetError, match=message):
            load(data)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('op { type: "Relu"\nop { type: "Relu" }', '"}" is missing before'),
        ('op { arg { name: "a" i: 1\narg { name: "b" } }', '"}" is missing before'),
        ('op { type: "Relu"', '"}" is missing'),
        ('op { arg { name: "a" value: 1 } }', "field of its type"),
        ('op { arg { name: "a" i: True } }', "1 or 0"),
        ("op { type: “Relu” }", "straight quotes"),
        ("// a net", "starts with #"),
    ],
)
def test_common_slips_get_their_own_hint(text, hint):
    with pytest.raises(bf.NetError) as caught:
        bf.load_net(text.encode())
    assert hint in caught.value.hint


def test_a_net_with_no_name_and_an_operator_like_no_other():
    with pytest.raises(bf.NetError, match=r"line 1: op 0 \(Linear\).*\n  hint: blobflow ops lists them"):
        bf.infer(bf.load_net(b'op { type: "Linear" }'))


def test_an_output_named_after_another_field_is_refused(tmp_path):
    bf.write_db({"image": [1.0], "label": [1]}, tmp_path / "a.minidb")
    text = b"""op { type: "CreateDB" output: "db" arg { name: "db" s: "a.minidb" } }
               op { type: "Read" input: "db" output: ["label", "pixels"] }"""
    with pytest.raises(bf.NetError, match='"label" would get the field "image"'):
        bf.infer(bf.load_net(text), root=tmp_path)
