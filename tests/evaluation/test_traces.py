"""Trace files, the steps made of them, and the `trace` and `balance` commands."""

import contextlib
import json
import os
import threading
import zipfile

import numpy as np
import pytest
import tiny
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from moejax import InputError
from moejax.evaluation import trace_files
from moejax.evaluation.trace_files import read_traces, write_trace
from moejax.evaluation.traces import Trace, make_steps
from moejax.vexpert.division import MAX_TOKENS
from moejax.vexpert.placement import balance_of

COUNTS = np.random.default_rng(0).integers(0, 99, (3, 2, 8)) * np.array([0, 1])[:, None]
IDS = np.random.default_rng(0).integers(0, 8, (50, 2, 3), np.uint8)


def recorded(path):
    return make_steps(read_traces(path), order="recorded")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.bfloat16])
def test_sglang_dumps_are_read_without_their_unused_rows(tmp_path, dtype):
    buffer = torch.zeros(8, 2, 6, dtype=dtype).permute(2, 1, 0)[1:]  # An offset, and strides.
    buffer[:3] = torch.tensor(COUNTS)
    dump = {"rank": 0, "logical_count": buffer, "average_utilization_rate_over_window": None}
    torch.save(dump, tmp_path / "dump.PT")
    assert np.array_equal(recorded(tmp_path / "dump.PT"), COUNTS)


def test_json_is_read_as_people_save_it(tmp_path):
    text = json.dumps({"rank": 0, "Logical_Count": COUNTS[0].astype(float).tolist()}, indent=1)
    (tmp_path / "a.JSON").write_bytes(("\ufeff\n" + text).replace("\n", "\r\n\r\n").encode())
    assert np.array_equal(recorded(tmp_path / "a.JSON"), COUNTS[:1])


def test_our_files_keep_the_number_of_experts_and_idle_steps(tmp_path):
    write_trace(tmp_path / "ids", Trace(IDS, experts=300))
    (trace,) = read_traces(tmp_path / "ids")
    assert trace.experts == 300 and np.array_equal(trace.topk_ids, IDS)
    counts = np.concatenate([0 * COUNTS, COUNTS])
    write_trace(tmp_path / "counts", Trace(counts=counts))
    assert np.array_equal(recorded(tmp_path / "counts"), counts)


@pytest.mark.filterwarnings("ignore:.*a token repeats an expert")
def test_an_archive_of_several_arrays_is_several_workloads(tmp_path):
    np.savez(tmp_path / "a.npz", maths=IDS, code=IDS[:9])
    np.save(tmp_path / "b.npy", IDS[:4])
    traces = read_traces(tmp_path / "a.npz") + read_traces(tmp_path / "b.npy")
    assert [(t.name, len(t.topk_ids)) for t in traces] == [("maths", 50), ("code", 9), ("b", 4)]


@pytest.mark.filterwarnings("error:.*is read as topk_ids")
@example(seed=592, sizes=(8, 2), tokens=101)
@given(st.integers(0, 999), st.sampled_from([(8, 2), (64, 6), (256, 8)]), st.integers(1, 4096))
def test_an_array_without_a_name_is_read_rightly_or_refused(tmp_path_factory, seed, sizes, tokens):
    path, random, (experts, top_k) = (
        tmp_path_factory.getbasetemp() / "a.npy",
        np.random.default_rng(seed),
        sizes,
    )
    ids = random.random((200, 3, experts)).argsort()[..., :top_k]
    np.save(path, ids)
    assert np.array_equal(read_traces(path)[0].topk_ids, ids)
    even = random.multinomial(tokens * top_k, random.dirichlet(np.ones(experts)), (5, 3))
    for counts in (even, even[0], 1 + random.integers(tokens, size=(5, 3, experts))):
        np.save(path, counts)
        steps = counts.reshape(-1, 3, experts)
        assert np.array_equal(read_traces(path, experts)[0].counts, steps)
        try:
            assert np.array_equal(read_traces(path)[0].counts, steps)
        except InputError as refusal:
            assert f"--experts {experts} if these are loads" in str(refusal)
            assert counts is not even or experts == 8  # So few counts may all differ.


def test_doubts_about_a_trace_are_said(tmp_path):
    np.savez(path := tmp_path / "a.npz", topk_ids=IDS.swapaxes(0, 1), code=IDS, seq_lens=[50])
    with pytest.warns(UserWarning) as said:
        read_traces(path)
    assert str(said[0].message).endswith("not replayed: code")
    assert "2 tokens and 50 layers" in str(said[1].message)
    np.savez(path, topk_ids=np.tile(IDS, (9, 1, 1)).swapaxes(0, 1))
    with pytest.raises(InputError, match="swap its first two axes"):
        read_traces(path)


def test_a_trace_may_come_through_a_pipe(tmp_path):
    write_trace(tmp_path / "a.npz", Trace(counts=COUNTS))
    text = json.dumps({"logical_count": COUNTS.tolist()})
    os.mkfifo(pipe := tmp_path / "pipe")
    for data in ((tmp_path / "a.npz").read_bytes(), text.encode()):
        threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
        assert np.array_equal(recorded(pipe), COUNTS)


def test_pickled_code_is_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"logical_count": Code()}, tmp_path / "a.pt")
    torch.save({"logical_count": Code()}, tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "c.npz", topk_ids=np.array([Code()]))
    for name, message in [("a.pt", "names posix.mkdir"), ("b.pt", "pickle"), ("c.npz", "pickle")]:
        with pytest.raises(InputError, match=message):
            read_traces(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"logical_count": [[1, 2], [3, -4]]}', r"logical_count\[1, 1\] is negative \(-4\)"),
        ('{"logical_count": [[1, NaN]]}', "not finite"),
        ('{"logical_count": [[1, 2], [3]]}', "ragged"),
        ('{"logical_count": [[1, null]]}', "only numbers"),
        ('{"logical_count": [1, 2]}', "must have the shape"),
        ('{"logical_count": [[]]}', "must have the shape"),
        ('{"logical_count": [[1e300]]}', "above the limit"),
        ('{"topk_ids": [[[-1]]]}', "negative"),
        ('{"topk_ids": [[[0.5]]]}', "whole numbers"),
        ('{"topk_ids": [[[4096]]]}', "number of experts"),
        ('{"topk_ids": [[[4]]], "experts": 4}', "names expert 4"),
        ('{"topk_ids": [[[0]]], "version": 2}', "version is 2"),
        ('{"logical_count": [[1, 2]], "experts": 4}', "counts for 2"),
        ('{"records": []}', "stat mode"),
        ("", "not valid JSON"),
        ("PK", "damaged"),
    ],
)
def test_bad_traces_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(InputError, match=f"bad.*{message}"):
        read_traces(tmp_path / "bad")


def test_small_files_that_unpack_to_too_much_are_refused(tmp_path, monkeypatch):
    torch.save({"logical_count": torch.ones(1).expand(4096, 4096, 4096)}, tmp_path / "view.pt")
    torch.save({"logical_count": [[[0] * 2000] * 2000] * 2000}, tmp_path / "list.pt")
    np.savez_compressed(tmp_path / "zeros.npz", topk_ids=np.zeros((9999, 9, 9)))
    monkeypatch.setattr(trace_files, "MAX_BYTES", 2**20)
    for name, message in [("view.pt", "its storage"), ("list.pt", "limit"), ("zeros.npz", "limit")]:
        with pytest.raises(InputError, match=message):
            read_traces(tmp_path / name)


@settings(max_examples=100)
@given(st.integers(0, 999), st.integers(0, 255))
def test_a_damaged_pickle_is_read_or_refused(tmp_path_factory, place, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.pt"
    torch.save({"logical_count": torch.tensor(COUNTS)}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: bytearray(archive.read(name)) for name in archive.namelist()}
    members["damaged/data.pkl"][place % len(members["damaged/data.pkl"])] = byte
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with contextlib.suppress(InputError):
        assert set(recorded(path).ravel()) <= set(COUNTS.ravel())


def test_steps_are_consecutive_or_drawn_tokens():
    steps = make_steps([Trace(IDS)], order="recorded", tokens=20)
    assert steps.shape == (2, 2, 8)
    assert steps[1, 1].tolist() == [(IDS[20:40, 1] == expert).sum() for expert in range(8)]
    whole = make_steps([Trace(IDS)], order="recorded")
    assert np.array_equal(make_steps([Trace(IDS)], steps=1, tokens=50), whole)
    drawn = make_steps([Trace(IDS), Trace(counts=COUNTS)], top_k=2)
    assert drawn.sum(axis=-1).tolist() == [[3072, 3072]] * 20 + [[0, 2048]] * 20
    odds = COUNTS[:, 1].sum(axis=0) / COUNTS.sum()
    assert drawn[20:, 1].mean(axis=0) / 2048 == pytest.approx(odds, abs=0.01)


def test_counts_beyond_32_bits_keep_their_balance():
    small, huge = (make_steps([Trace(counts=COUNTS * n)], order="recorded") for n in (1, 2**40))
    assert huge.sum(axis=-1).max() <= MAX_TOKENS
    assert balance_of(huge) == pytest.approx(balance_of(small))


@pytest.mark.parametrize(
    ("traces", "settings", "message"),
    [
        ([Trace(IDS), Trace(IDS[:, :1], name="b")], {}, "b has 1 layers"),
        ([Trace(IDS), Trace(counts=COUNTS[..., :5])], {}, "has 5 experts, not 8"),
        ([Trace(IDS)], {"experts": 7}, "has 8 experts, not 7"),
        ([Trace(IDS)], {"experts": 4096, "steps": 2**20}, "above the limit"),
        ([Trace(IDS)], {"tokens": 0}, "tokens must be"),
        ([Trace(np.zeros((1, 99, 9)))], {"tokens": 2**20}, "choices of an expert"),
        ([], {}, "at least one"),
    ],
)
def test_traces_that_do_not_make_steps_are_refused(traces, settings, message):
    with pytest.raises(InputError, match=message):
        make_steps(traces, **settings)


def test_trace_records_what_the_model_routes(run, checkpoint, original, tmp_path):
    (text := tmp_path / "text.txt").write_text(tiny.text(250))
    options = ["--windows", 2, "--window-size", 16, "--backend", "reference", "--json"]
    assert run("trace", checkpoint, "--text", text, "-o", tmp_path / "t", *options)["tokens"] == 32
    routing = original.routing(original.windows(tiny.text(250), 2, 16)[1], original.gate())
    (trace,) = read_traces(tmp_path / "t")
    assert trace.experts == original.architecture.experts.count
    assert np.array_equal(trace.topk_ids[16:], routing.experts.swapaxes(0, 1))


def test_balance_reports_draws_and_writes_for_sglang(run, tmp_path):
    (dump := tmp_path / "dump.json").write_text(json.dumps({"logical_count": COUNTS.tolist()}))
    command = ["balance", dump, "--devices", 4, "--order", "Recorded", "--policy", "Vanilla"]
    files = ["--plot", tmp_path / "a.svg", "--sglang", tmp_path / "a.json", "--dense-layers", 1]
    result = run(*command, "--policy", "eplb:1", *files, "--json")
    loads = COUNTS[:, 1].reshape(3, 4, 2).sum(axis=-1)
    assert result["balance"] == pytest.approx((loads.mean(axis=1) / loads.max(axis=1)).mean())
    assert [row["bytes_per_step"] > 0 for row in result["policies"]] == [False, True]
    assert f"{result['balance']:.3f}" in run(*command)
    assert "eplb:1" in (tmp_path / "a.svg").read_text()

    ((key, rows),) = json.loads((tmp_path / "a.json").read_text()).items()
    assert key == "physical_to_logical_map" and result["ep_num_redundant_experts"] == 4
    assert result["dense_layers"] == 1  # The dump has that one already.
    assert np.shape(rows) == (2, 12) and all(set(row) == set(range(8)) for row in rows)
    assert rows[1].count(COUNTS[:, 1].sum(axis=0).argmax()) > 1
    assert run(*command, "--json")["dense_layers"] == 1
    run(*command, "--sglang", tmp_path / "a.json", "--dense-layers", 3)
    assert len(json.loads((tmp_path / "a.json").read_text())[key]) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.npz"], "cannot read missing.npz"),
        (["--plot", "a.gif"], "must end in"),
        (["--plot", "no/a.png"], "folder that exists"),
        (["--sglang", "a.pt"], "ending in .json"),
        (["--sglang", "dump.json"], "is one of the traces"),
    ],
)
def test_balance_refuses_mistakes(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dump.json").write_text('{"logical_count": [[1, 2]]}')
    assert message in run("balance", "dump.json", "--devices", 2, *options, status=2)
