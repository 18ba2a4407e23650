"""Several outputs from one calibration, and a calibration that is saved for later."""

import json
from pathlib import Path

import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.conversion.budget import costs
from mlx_hadamard.conversion.calibrate import corpus, gradients, layerwise
from mlx_hadamard.conversion.solve import stages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = dict(effort="fast", calibration_tokens=16)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def calls(monkeypatch):
    """The names of the measurements that were made, and the stages that were solved."""
    made = []

    def watch(module, name, label=None):
        real = getattr(module, name)

        def watched(*args, **kwargs):
            made.append(label(*args) if label else name)
            return real(*args, **kwargs)

        monkeypatch.setattr(module, name, watched)

    watch(corpus, "sample")
    watch(gradients, "backward_pass")
    watch(costs, "measure_costs")
    watch(stages, "visit_stages")
    watch(stages, "rotate_stage", lambda stage, _, job: (stage.path, job.target.scheme.bits))
    monkeypatch.setattr(layerwise, "_BOOKMARK_EVERY_SECONDS", 0)
    return made


def test_each_size_is_what_its_own_run_writes_and_all_is_measured_once(source, tmp_path, calls):
    results = convert(source(), tmp_path / "set", bits=[3], bpw=[6.5, 8], **QUICK)
    measured = [name for name in calls if isinstance(name, str)]
    assert measured == ["sample", "backward_pass", "measure_costs", "visit_stages"]
    own = {"3bit": dict(bits=3), "6.5bpw": dict(bpw=6.5), "8bpw": dict(bpw=8)}
    for result, (suffix, settings) in zip(results, own.items(), strict=True):
        alone = convert(source(), tmp_path / suffix, **QUICK | settings)
        assert (result.path, result.kl) == (str(tmp_path / f"set-{suffix}"), alone.kl)
        assert contents(tmp_path / f"set-{suffix}") == contents(tmp_path / suffix)


def test_a_tied_model_is_fused_anew_for_each_number_of_bits(source, tmp_path, calls):
    convert(source(), tmp_path / "set", bits=[3, 6], rotation="fused", **QUICK)
    assert (calls.count("sample"), calls.count("visit_stages")) == (1, 2)
    convert(source(), tmp_path / "alone", bits=6, rotation="fused", **QUICK)
    assert contents(tmp_path / "set-6bit") == contents(tmp_path / "alone")


def test_a_set_goes_on_after_a_stop_even_with_other_sizes(source, tmp_path, calls):
    def stopping(stage, done, times=1):
        def progress(*step):
            seen.append(step[:2])
            if seen.count((stage, done)) == times:
                raise KeyboardInterrupt

        seen = []
        return progress

    with pytest.raises(KeyboardInterrupt):
        convert(
            source(), tmp_path / "m", bits=[3, 4], progress=stopping("Solving blocks", 2), **QUICK
        )
    calls.clear()
    with pytest.raises(KeyboardInterrupt):  # the first is written and checked by then
        convert(source(), tmp_path / "m", bits=[4, 6], progress=stopping("Scoring", 0, 2), **QUICK)
    assert calls == ["visit_stages", ("model.layers.0", 6), ("model.layers.1", 6), ("", 4), ("", 6)]
    calls.clear()
    convert(source(), tmp_path / "m", bits=[4, 6], **QUICK)
    convert(source(), tmp_path / "m-3bit", bits=3, **QUICK)
    assert calls == ["visit_stages", ("", 3)]
    convert(source(), tmp_path / "unbroken", bits=[3, 4, 6], **QUICK)
    for bits in 3, 4, 6:
        assert contents(tmp_path / f"m-{bits}bit") == contents(tmp_path / f"unbroken-{bits}bit")
    assert not list(tmp_path.glob(".*"))


def test_a_set_goes_on_after_a_stop_between_its_renames(source, tmp_path, monkeypatch, calls):
    def rename(path, target):
        if target.name == "m-4bit":
            raise KeyboardInterrupt
        return real(path, target)

    real = Path.rename
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        convert(source(), tmp_path / "m", bits=[3, 4], **QUICK)
    first = contents(tmp_path / "m-3bit") | {"notes.txt": b"mine"}
    (tmp_path / "m-3bit/notes.txt").write_text("mine")
    calls.clear()
    with pytest.raises(InputError, match="m-3bit exists already"):
        convert(source(), tmp_path / "m", bits=[3, 4], seed=1, **QUICK)
    convert(source(), tmp_path / "m", bits=[3, 4], **QUICK)
    assert contents(tmp_path / "m-3bit") == first and load(tmp_path / "m-4bit") and not calls
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(InputError, match="m-3bit exists already"):
        convert(source(), tmp_path / "m", bits=[3, 4], **QUICK)


def test_the_command_prints_an_array(cli, source, tmp_path):
    flags = "--effort", "fast", "--calibration-tokens", 16, "-o", tmp_path / "m"
    found = json.loads(cli("convert", source(), "--bits", "3,8", *flags, "--json")[1])
    assert [x["path"] for x in found] == [str(tmp_path / "m-3bit"), str(tmp_path / "m-8bit")]
    assert found[0]["kl"] > 100 * found[1]["kl"] > 0
    status, _, errors = cli("convert", source(), "--bits", "4,8", *flags)
    assert status == 1 and "m-8bit exists already" in errors and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (dict(bits=[3, 3]), "3bit is given twice"),
        (dict(bpw=[]), "empty"),
        (dict(bits=[4, 7]), "not 7"),
        (dict(bpw=[8, 2]), "smaller than --bpw"),
    ],
)
def test_one_wrong_size_refuses_the_set_before_any_work(source, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "m", progress=pytest.fail, **QUICK | settings)
    assert not list(tmp_path.iterdir())


def test_a_saved_calibration_gives_the_same_weights(source, tmp_path, calls):
    saved, tokenizer = tmp_path / "new/calibration.txt", load(source())[1]
    convert(source(), tmp_path / "first", save_calibration=saved, **QUICK)
    records = list(map(json.loads, saved.read_bytes().splitlines()))
    assert [x["held_out"] for x in records] == [True] * 4 + [False]
    assert any(tokenizer.encode(x["text"]) != x["tokens"] for x in records)  # text would not do
    saved.write_bytes(saved.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert not convert(source(), tmp_path / "again", calibration=saved, **QUICK).notes
    assert weights(tmp_path / "again") == weights(tmp_path / "first") and calls.count("sample") == 1

    records[0]["text"] = "Edited by hand."
    saved.write_text("\n".join(map(json.dumps, records)))
    edited = convert(source(), tmp_path / "edited", calibration=saved, **QUICK)
    convert(source(), tmp_path / "texts", calibration=[x["text"] for x in records], **QUICK)
    assert "was edited" in edited.notes[0]
    assert (
        weights(tmp_path / "edited") == weights(tmp_path / "texts") != weights(tmp_path / "first")
    )


def test_saving_a_calibration_destroys_nothing(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "old.jsonl").write_text(old := '{"held_out": true, "text": "a", "tokens": [5]}')
    for name, said in (
        ("notes.txt", "not a saved"),
        ("m/a.jsonl", "outside"),
        ("old.jsonl", "--overw"),
    ):
        with pytest.raises(InputError, match=said):
            convert(source(), tmp_path / "m", save_calibration=tmp_path / name, **QUICK)
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "old.jsonl")] == ["mine", old]
