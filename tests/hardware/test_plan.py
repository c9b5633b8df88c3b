"""Plans against the bytes that stores and loaded models really take; random stores; large pools."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny

import moejax
from host_ffi.memory import memory_limit
from moejax.sizes import size
from moejax.store.pool import stacks_to_preload
from moejax.umia.latency import KernelRates, load_hardware, save_hardware

SMALL = {"hidden_size": 256, "vocab_size": 8200, "intermediate_size": 300, "n_routed_experts": 32}
SMALL |= {"moe_intermediate_size": 128, "num_attention_heads": 2, "q_lora_rank": 64}


@pytest.fixture(scope="module")
def random_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    return moejax.synthesize("DeepSeek-R1", folder, layers=2, changes=SMALL).folder


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def test_a_random_store_runs_and_takes_the_bytes_that_were_planned(random_store):
    model, plan = moejax.load(random_store), moejax.plan(random_store, devices=0).footprint
    assert (model.architecture.depth, model.architecture.sparse_layers) == (5, (3, 4))
    logits = model.logits(np.arange(32))
    assert 0.5 < logits.std() < 2 and len(np.unique(logits[-1])) > 2000
    files = {path.name: path.stat().st_size for path in random_store.rglob("*") if path.is_file()}
    pool = sum(size for name, size in files.items() if name.endswith(".bin"))
    assert plan.host_bytes == files["neurons.bin"]
    assert plan.disk_bytes == pytest.approx(sum(files.values()), rel=0.01)
    held = pool + nbytes(model.params) + nbytes(model.new_cache(1, 8192).arrays)
    assert plan.memory_bytes == pytest.approx(held, rel=1e-4)


def test_a_random_store_refines_what_was_asked(run, random_store):
    sizes = ["--prompt-tokens", 8, "--decoded-tokens", 64, "--repeats", 1]
    for budget in (0.5, 2):
        found = run("bench", random_store, "--gate", f"neurons:{budget}", *sizes, "--json")
        assert found["mean_refined"] == pytest.approx(budget, rel=0.1)


def test_a_gpus_plan_is_what_the_hybrid_backend_places(store):
    model = moejax.load(store, moejax.Hybrid(device="cpu", device_memory="50%"))
    plan = moejax.plan(store, "desktop", device_memory="50%").footprint
    weights = plan.device_bytes - plan.cache_bytes - plan.working_bytes
    assert weights == pytest.approx(nbytes(model.params), rel=0.01)
    assert plan.host_bytes == plan.refinement_bytes + plan.base_bytes * 10 // 21


def test_deepseek_v3_on_the_papers_machine(run):
    plan = run("plan", "deepseek-v3", "--hardware", "paper", "--recipe", "paper", "--json")
    matrices = 58 * 256 * 7168 * 2048
    assert plan["base_bytes"] == matrices * 3 * 1.625 / 8
    assert plan["refinement_bytes"] == matrices * (2 * 2.625 + 4.125) / 8
    assert plan["fits"] and plan["gpus"] == 2 and plan["device_bytes"] < 2 * 78e9
    rates = [each["decode_tokens_per_s"] for each in plan["estimates"].values()]
    assert list(plan["estimates"]) == ["all", "impact:3", "impact:2", "none"]
    assert rates == sorted(set(rates))


def seconds_with(tmp_path, model, gate="none", depth=0, **slow):
    """Of a layer in decode and of a prompt, on a host where only some kernels take any time."""
    instant = KernelRates(
        **{
            name: [1e30] * 4 if name.endswith(("bits", "bytes_per_s")) else 1e30
            for name in KernelRates.model_fields
        }
    )
    paper, kernels = (
        load_hardware("paper-h100"),
        instant.model_copy(update={"call_s": 1e-30} | slow),
    )
    rates = paper.rates.model_copy(update={"host_bytes_per_s": 1e30})
    save_hardware(
        tmp_path / "p.toml", paper.model_copy(update={"rates": rates, "kernels": kernels})
    )
    plan = moejax.plan(model, tmp_path / "p.toml", devices=0, gates=[gate], depth=depth)
    return plan.estimates[gate].decode_layer_s, 512 / plan.estimates[gate].prefill_tokens_per_s


def test_an_estimate_takes_the_rate_of_each_format_and_number_of_tokens(tmp_path):
    def seconds(gate, **slow):
        return seconds_with(tmp_path, "qwen3-235b", gate, **slow)

    expert, attention, curve = 3 * 4096 * 1536, 4096 * 128 * (64 + 4 + 4 + 64), (1.0, 2.0, 4.0, 8.0)
    assert seconds("none", products_per_s_6_bits=curve)[0] == pytest.approx(attention)
    decode, prefill = seconds("none", products_per_s_2_bits=curve)
    assert decode == pytest.approx(8 * expert)
    assert prefill == pytest.approx(94 * 128 * expert * (4 + 4 / 3), rel=0.01)  # 32 tokens each.
    assert seconds("top:2", products_per_s_2_bits=curve)[0] == pytest.approx((8 - 2 / 3) * expert)
    records = 1536 * (4096 * (2 * 2.125 + 5.125) / 8 + 512)
    assert seconds("neurons:1", scattered_bytes_per_s=curve)[0] == pytest.approx(records)
    assert seconds("top:2", whole_bytes_per_s=curve)[0] == pytest.approx(2 * records)
    assert list(moejax.plan("qwen3-235b", "paper").estimates)[1:3] == ["neurons:2", "neurons:1"]


def test_an_estimate_counts_only_the_positions_that_a_token_sees(tmp_path):
    latent, seen = 128 * (576 + 512), 2**16
    for model, products in {
        "deepseek-v3": latent * seen,
        "deepseek-v3.2": latent * 2048 + 64 * 128 * seen,
        "gpt-oss-20b": 64 * 128 * (seen + 128) / 2,
        "qwen3.8-flash-next": (24 * 512 * 2051 + 4 * 128 * seen / 4) / 4,
        "deepseek-v4-flash": 64 * 1024 * (128 + (21 * 512 + 20 * seen / 128) / 43)
        + 64 * 128 * seen / 4 * 21 / 43,
    }.items():
        found, _ = seconds_with(tmp_path, model, depth=seen - 65, attention_products_per_s=1.0)
        assert found == pytest.approx(products), model
    found, _ = seconds_with(tmp_path, "qwen3.5-35b", depth=seen, recurrent_values_per_s=1.0)
    assert found == pytest.approx(32 * 128 * 128 * 3 / 4)


def test_windows_and_strides_save_memory_and_a_table_takes_none():
    def growth(model):
        sizes = [
            moejax.plan(model, "paper", devices=0, cache_tokens=tokens).footprint.cache_bytes
            for tokens in (2**16, 2**17)
        ]
        return (sizes[1] - sizes[0]) / 2**16

    assert growth("gpt-oss-20b") == 12 * 2 * 8 * 64 * 2
    assert growth("deepseek-v4-flash") == 2 * (21 * (512 + 128) / 4 + 20 * 512 / 128)
    plan = moejax.plan("qwen3.8-flash-next", "desktop", devices=0)
    taken = plan.footprint
    assert plan.fits and taken.table_bytes > 51e9 and taken.dense_bytes < 5e9
    assert taken.disk_bytes + taken.cache_bytes + taken.working_bytes == (
        taken.memory_bytes + taken.table_bytes
    )


def test_a_random_table_of_ngrams_is_small_unless_its_size_is_given(tmp_path):
    narrow = {"hidden_size": 32, "ple_embed_dim": 32, "vocab_size": 64, "eos_token_id": 1}
    narrow |= {"num_experts": 10, "moe_intermediate_size": 16, "linear_num_value_heads": 16}
    for rows, more in [(2**16, {}), (70000, {"ngram_vocab_size_base": 70000})]:
        folder = tmp_path / str(rows)
        store = moejax.synthesize("qwen3.8-flash-next", folder, layers=2, changes=narrow | more)
        assert store.architecture.ngrams[0][1].rows == pytest.approx(16 * rows, rel=0.01)


def test_plans_say_what_does_not_fit(run, tmp_path):
    assert moejax.plan("qwen3-235b", "paper-h100", recipe="by-expert").footprint.gpus == 2
    paged, roomy = (moejax.plan("kimi-k2", name, devices=1) for name in ("desktop", "paper-h100"))
    assert not paged.fits and "read from disk" in paged.notes[0] and roomy.fits
    assert paged.estimates["all"].decode_tokens_per_s < 1
    assert "It cannot run" in run("plan", "kimi-k2", "--hardware=desktop", "--device-memory=8GB")
    text = run("plan", "qwen3-235b", "--hardware", "paper-4090", "--gate", "skip:4")
    assert re.search(r"base_share +1\n.*estimated.*skip:4.*are estimates", text, re.DOTALL)


def test_plans_say_how_they_count_a_gpus_cache_and_experts(run):
    qwen = moejax.plan("qwen3-235b", "desktop")
    assert qwen.footprint.cache_bytes == 1.5 * 94 * 8192 * 4 * 2 * 128 * 2
    assert "counted 1.5 times" in run("plan", "qwen3-235b", "--hardware", "desktop")
    assert "1.5 times" not in run("plan", "qwen3-235b", "--hardware", "desktop", "--devices", 0)
    [note] = [each for each in qwen.notes if "give up their memory" in each]
    assert f"The {size(qwen.footprint.base_share * qwen.footprint.base_bytes)} that" in note
    assert "give up" not in run("plan", "qwen3-235b", "--hardware", "paper")


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        ("[capacity]\nmemory_bytes = 137e9\ngpus = 1\ngpu_bytes = 23.3e9", "rates"),
        ("[capacity]\ngpus = 1", "capacity.memory_bytes, capacity.gpu_bytes, rates"),
        ("[capacity]\nmemory_bytes = 137e9\ngpu_bytes = 23.3e9", "capacity.gpus, rates"),
        ("[rates]\nhost_bytes_per_s = 70e9", "capacity, rates.exchange_s"),
    ],
)
def test_what_a_profile_lacks_is_the_desktops_and_is_named(tmp_path, text, lacking):
    (tmp_path / "mine.toml").write_text(text)
    mine, desktop = (moejax.plan("qwen3-235b", h) for h in (tmp_path / "mine.toml", "desktop"))
    assert (mine.estimates, mine.footprint) == (desktop.estimates, desktop.footprint)
    [note] = set(mine.notes) - set(desktop.notes)
    assert f"lacks {lacking}, so" in note


def test_a_capacity_that_names_no_gpu_has_none(tmp_path):
    (tmp_path / "mine.toml").write_text("[capacity]\nmemory_bytes = 500e9")
    assert moejax.plan("qwen3-235b", tmp_path / "mine.toml").footprint.gpus == 0


def test_mistakes(run, random_store, tmp_path):
    (old := tmp_path / "old.toml").write_text("[latency]\nsigma=0.1\neta=0.1\nr_star=2")
    for message, *arguments in [
        ("one of deepseek-r1, deepseek-v3", "plan", "deepseek"),
        ("needs [capacity]", "plan", "kimi-k2", "--hardware", old),
        ("the machine has 2", "plan", "kimi-k2", "--hardware=paper", "--devices=3"),
        ("stores neurons", "plan", "kimi-k2", "--gate=neurons:1", "--recipe=paper"),
        ("outside the model's context", "plan", "gpt-oss-20b", "--depth=131072"),
        ("up to 8", "plan", "kimi-k2", "--gate=top:9"),
        ("has 58 layers", "synthesize", "deepseek-v3", "-o", tmp_path / "s", "--layers=59"),
        ("not a key", "synthesize", "deepseek-v3", "-o", tmp_path / "s", "--set=hiden_size=8"),
        ("a key and JSON", "synthesize", "deepseek-v3", "-o", tmp_path / "s", "--set=hidden_size"),
        ("already holds a store", "synthesize", random_store, "-o", random_store, "--layers=1"),
    ]:
        assert message in run(*arguments, status=2)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max"}),
        ("0::/a", {"a/memory.max": "8192", "a/memory.high": "4096"}),
        ("4:memory:/a\n1:cpu:/b", {"memory/a/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_memory_limit_is_the_tightest_control_groups(tmp_path, membership, files):
    assert memory_limit(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == 4096


def test_what_gpus_hold_needs_no_room_on_the_host():
    pool = {"gate_up": 10**11, "down_high": 10**11}
    assert stacks_to_preload(pool, {"gate_up": 1}, 0, 3 * 10**11) == set(pool)
    assert stacks_to_preload(pool, {"gate_up": 1}, 0, 15 * 10**10) == {"down_high"}
    with pytest.warns(UserWarning, match="the experts take 150 GB"):
        assert not stacks_to_preload(pool, {"gate_up": 0.5}, 0, 15 * 10**10)


def resident_pool_bytes(folder):
    pattern = re.escape(str(folder)) + r"/experts/.*\n(?:.*\n)*?Rss: +(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def test_a_pool_larger_than_memory_warns_and_is_read_on_demand(store, model, tmp_path, monkeypatch):
    copy, ids = tiny.copy(store, tmp_path), tiny.tokens(9)
    with monkeypatch.context() as patch:
        patch.setattr("moejax.store.split.memory_limit", lambda: 2**29)
        with pytest.warns(UserWarning, match="read from disk as it is needed"):
            paged = moejax.load(copy, threads=2)
    assert resident_pool_bytes(copy) == 0
    eager = moejax.load(copy)
    assert resident_pool_bytes(eager.folder) >= sum(p.stat().st_size for p in copy.glob("*/*.bin"))
    np.testing.assert_array_equal(paged.logits(ids), model.logits(ids))


def test_an_original_larger_than_memory_is_refused(checkpoint, monkeypatch):
    monkeypatch.setattr("moejax.store.pool.memory_limit", lambda: 2**29)
    with pytest.raises(moejax.InputError, match=r"original weights take at least 1\.\d+ MB"):
        moejax.load(checkpoint)
