import signal
import subprocess
import sys
import time

import pytest
import tiny

COMMAND = [sys.executable, "-m", "moejax"]


def test_generate_converts_on_first_use(run, checkpoint, model):
    result = run("generate", checkpoint, "Hi", "--gate", "top:3", "--max-tokens", 9, "--json")
    expected = model.stream("Hi", gate="top:3", max_tokens=9).finish()
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert (result["backend"], result["mean_refined"]) == ("cpu", 3)


def test_generate_reads_standard_input_and_token_ids(run, store, model):
    text = run("generate", store, "-", "--raw", "--max-tokens", 9, stdin=b"\xef\xbb\xbfa\r\nb")
    assert text == model.generate("a\nb", chat=False, max_tokens=9) + "\n"
    result = run("generate", store, "[1, 2]", "--token-ids", "--max-tokens", 4, "--json")
    assert result["token_ids"] == model.generate([1, 2], max_tokens=4)


def test_chat_remembers_the_conversation_until_cleared(run, store, model):
    first = model.generate("A", max_tokens=9)
    turns = zip(["user", "assistant", "user"], ["A", first, "B"], strict=True)
    second = model.generate([{"role": r, "content": c} for r, c in turns], max_tokens=9)
    output = run("chat", store, "--max-tokens", 9, stdin=b"A\n\nB\n/clear\nA\n")
    assert output == f"{first}\n{second}\n{first}\n"


def test_convert_reports_the_bits_that_the_files_hold(run, checkpoint, tmp_path):
    result = run("convert", checkpoint, "-o", tmp_path, "--json")
    bits = {path.stem: 8 * path.stat().st_size for path in (tmp_path / "experts").iterdir()}
    matrix = 3 * 7 * 96 * 33
    assert result["base_bits"] == pytest.approx((bits["gate_up"] + bits["down"]) / (3 * matrix))
    assert result["residual_bits"] == 8 * (32 + 4) / 96  # A row's codes, and its padded scale.
    assert 2 * result["residual_bits"] + result["high_down_bits"] == pytest.approx(
        bits["neurons"] / matrix
    )


def test_eval_compares_gates(run, store, checkpoint, tmp_path):
    (text := tmp_path / "text.txt").write_text(tiny.text(100))
    arguments = ["eval", store, "--text", text, "--reference", checkpoint, "--window-size", 128]
    result = run(*arguments, "--gate", "all", "--gate", "none", "--json")
    refined, plain = result["gates"]
    assert 0 < result["kl"] == refined["kl"] == refined["decode"]["kl"] < plain["kl"]
    assert plain["kl_difference"] > 3 * plain["kl_difference_error"] > 0
    assert (refined["mean_refined"], plain["host_bytes_per_token"]) == (4, 0)
    assert f"{result['kl']:.4f}" in run(*arguments, "--gate", "all")


def test_bench_reports_what_ran(run, store):
    result = run("bench", store, "--gate", "top:2", "--threads", 1, "--repeats", 1, "--json")
    assert result["prefill_tokens_per_s"] > 0 and result["decode_tokens_per_s"] > 0
    assert (result["prompt_tokens"], result["decoded_tokens"]) == (512, 128)
    assert (result["mean_refined"], result["threads"], result["backend"]) == (2, 1, "cpu")


def test_bench_takes_a_prompt_that_fills_the_context(run, store):
    sizes = ["--prompt-tokens", 2000, "--decoded-tokens", 2, "--repeats", 1]
    assert run("bench", store, *sizes, "--json")["prompt_tokens"] == 1500


def test_the_breakdown_counts_the_bytes_that_a_gate_reads(run, store, model):
    sizes = ["--prompt-tokens", 8, "--decoded-tokens", 4, "--depth", 200, "--repeats", 1]
    stages = run("bench", store, "--gate", "top:1", "--breakdown", *sizes, "--json")["breakdown"]
    pool, decode = model.params.pool, stages["decode"]
    assert decode["base gate and up"]["bytes_read"] == 3 * 4 * pool.gate_up.layout.nbytes
    refining = (decode[stage]["bytes_read"] for stage in ("residual gate and up", "high down"))
    assert sum(refining) == 3 * pool.neurons.layout.nbytes
    assert decode["attention"]["bytes_read"] == 3 * 2 * 32 * 4 * 202.5
    assert {"qkv", "attention out", "head"} <= stages["prefill"].keys()
    assert "a token of decode" in run("bench", store, "--breakdown", *sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--gate", "top:5"], "above the model's 4 experts"),
        (["Hi", "--backend", "tpu"], "unknown backend"),
        (["Hi", "--threads", 0], "threads must be"),
        (["Hi", "--temperature", -1], "temperature"),
        ([""], "the prompt is empty"),
        (["x" * 2000], "more than the model's context"),
        (["1,999", "--token-ids"], "token id 999"),
        (["1,x", "--token-ids"], "takes token ids"),
        (["\udcff"], "not valid Unicode"),
    ],
)
def test_mistakes_exit_with_one_line(run, store, arguments, message):
    error = run("generate", store, *arguments, status=2)
    assert message in error and error.count("\n") == 1


def test_a_misspelt_gate_is_refused_before_the_model_is_looked_for(run):
    assert "unknown gate 'al'" in run("generate", "nowhere", "Hi", "--gate", "al", status=2)


def test_chat_refuses_bytes_that_are_not_utf8(run, store):
    assert "UTF-8" in run("chat", store, stdin=b"\xe9\n", status=2)


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "moejax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in result.stdout and "jaxlib" not in result.stderr


def test_ctrl_c_stops_quietly_and_programs_are_cached_on_disk(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    command = [*COMMAND, "bench", store, "--gate", "all", "--repeats", "100000000"]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Measuring")
        while process.poll() is None and not list(tmp_path.glob("programs/*decode*")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()


def test_hybrid_options(run, checkpoint, store):
    options = ["--baseline", "KTransformers", "--device", "cpu", "--devices", 2, "--json"]
    result = run("generate", checkpoint, "Hi", "--max-tokens", 2, *options)
    assert (result["backend"], result["kernels"], result["devices"]) == ("hybrid", "twin", 2)
    assert (result["device_share"], len(result["token_ids"])) == (0, 2)
    for options, message in [
        (["--backend", "cpu", "--device-memory", "1GB"], "--device-memory is for the hybrid"),
        (["--device-memory", "1kB", "--device", "cpu"], "a device needs"),
        (["--device", "gpu"], "a GPU was asked for, but"),
    ]:
        assert message in run("generate", store, "Hi", *options, status=2)
