"""Describes the documented surface, by using nothing else.

write_fixtures.py saves what the release gives here, and test_interface.py compares today's with it.
"""

import contextlib
import dataclasses
import functools
import http.client
import inspect
import io
import json
import numbers
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import released_stores as stores
import tiny
import typer
from prometheus_client.parser import text_string_to_metric_families

import moejax
from moejax.cli import app

REPRODUCE = Path(__file__).parents[2] / "experiments" / "reproduce.py"


def signature(name):
    """Of a name such as `moejax:Model.logits`. A default that is no plain value is left out."""
    parameters = []
    for each in inspect.signature(pkgutil.resolve_name(name)).parameters.values():
        if each.name != "self":
            is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            required = each.default is each.empty and not is_variadic
            parameters.append({"name": each.name, "kind": each.kind.name, "required": required})
            if isinstance(each.default, str | int | float | tuple | None):
                parameters[-1]["default"] = json.loads(json.dumps(each.default))
    return parameters


def commands():
    """Each command's options by their spellings, and its arguments by their places."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        described[name], place = {}, 0
        for each in command.params:
            traits = {"required": each.required, "values": each.nargs}
            if each.param_type_name == "argument":
                place += 1
                described[name][f"argument {place}"] = traits
                continue
            traits["values"] *= not each.is_flag
            given = {"repeats": each.multiple or None, "variable": each.envvar}
            given["default"] = None if each.is_flag else each.default
            traits |= {key: value for key, value in given.items() if value is not None}
            described[name] |= dict.fromkeys([*each.opts, *each.secondary_opts], traits)
    return described


def reproduce(*arguments):
    """Runs experiments/reproduce.py, and returns what it printed."""
    with (
        mock.patch.object(sys, "argv", [str(REPRODUCE), *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_path(str(REPRODUCE), run_name="__main__")
        except SystemExit as stop:
            assert not stop.code
    return output.getvalue()


def outline(value, path=""):
    """A line for each key at any depth, and one for the kind of each value but null."""
    if isinstance(value, Mapping):
        inner = {f"{path}.{key}".lstrip("."): each for key, each in value.items()}
        return set(inner).union(*(outline(each, key) for key, each in inner.items()))
    if isinstance(value, np.ndarray | jax.Array) and value.ndim:
        kind = {"b": "bool", "i": "int", "u": "int", "f": "float"}[value.dtype.kind]
        return {f"{path}: {kind}{list(value.shape)}"}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return {f"{path}: list"}.union(*(outline(each, f"{path}[]") for each in value))
    for kind, types in [
        ("bool", bool | np.bool_),
        ("number", numbers.Real | np.ndarray | jax.Array),
        ("text", str),
        ("path", Path),
    ]:
        if isinstance(value, types):
            return {f"{path}: {kind}"}
    return set()


def members(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


@dataclasses.dataclass
class Workspace:
    """A folder of inputs, which probes share so that they also share compiled programs."""

    folder: Path
    run: Callable | None = None  # As the fixture of that name.

    def __post_init__(self):
        self.store = stores.copy("plain", self.folder)
        self.checkpoint = stores.copy("checkpoint", self.folder)
        self.trace, self.prompts = stores.FIXTURES / "trace.npz", self.folder / "prompts.txt"
        self.prompts.write_text("A\nB\n")
        self.text = self.folder / "text.txt"
        self.text.write_text(tiny.text(100))

    @functools.cached_property
    def model(self):
        return stores.load(self.store, "cpu")

    def json(self, *arguments):
        return self.run(*arguments, "--json")

    def new_store(self, name):
        return stores.copy("plain", self.folder / name)


PROBES, SLOW = {}, set()


def probe(function=None, *, slow=False):
    """A probe takes a `Workspace`, and returns something whose outline is the promise."""

    def register(function):
        PROBES[function.__name__] = lambda workspace: outline(function(workspace))
        SLOW.update([function.__name__] * slow)
        return function

    return register(function) if function else register


SHORT = ("--max-tokens", 2, "--threads", 1)
WINDOWS = ("--windows", 1, "--window-size", 32)
BRIEF = ("--prompt-tokens", 8, "--decoded-tokens", 2, "--repeats", 1, "--threads", 1)
MESH = ("--policy", "waterfill", "--slots", 1)


@probe
def generate_json(at):
    return at.json("generate", at.store, "Hi", *SHORT)


@probe
def generate_prompts_json(at):
    output = at.folder / "replies.jsonl"
    printed = at.json("generate", at.store, "--prompts", at.prompts, "-o", output, *SHORT)
    return {"printed": printed, "lines": [*map(json.loads, output.read_text().splitlines())]}


@probe(slow=True)
def generate_hybrid_json(at):
    return at.json("generate", at.store, "Hi", "--device", "cpu", "--device-memory", "50%", *SHORT)


@probe(slow=True)
def generate_mesh_json(at):
    trace = at.folder / "steps.npz"
    printed = at.json("generate", at.store, "Hi", *MESH, "--trace", trace, *SHORT)
    with np.load(trace) as arrays:
        return {"printed": printed, "file": {key: arrays[key].tolist() for key in arrays}}


@probe
def plan_json(at):
    return at.json("plan", "qwen3-235b", "--hardware", "desktop", "--gate", "all")


@probe
def convert_json(at):
    return at.json("convert", at.checkpoint, "-o", at.folder / "converted")


@probe
def synthesize_json(at):
    return at.json("synthesize", at.checkpoint, "-o", at.folder / "random", "--layers", 1)


@probe(slow=True)
def calibrate_json(at):
    limits = "--prefill-latency", 1, "--decode-latency", 1
    options = "--windows", 1, "--hardware", stores.FIXTURES / "hardware.toml"
    return at.json("calibrate", at.new_store("command"), "--text", at.text, *options, *limits)


@probe
def eval_json(at):
    options = "--reference", at.store, "--gate", "all", "--gate", "none"
    return at.json("eval", at.store, "--text", at.text, *WINDOWS, *options)


@probe
def bench_json(at):
    return at.json("bench", at.store, *BRIEF)


@probe(slow=True)
def bench_breakdown_json(at):
    return at.json("bench", at.store, "--breakdown", *BRIEF)


@probe(slow=True)
def bench_hybrid_json(at):
    return at.json("bench", at.store, "--device", "cpu", *BRIEF)


@probe(slow=True)
def bench_mesh_json(at):
    return at.json("bench", at.store, *MESH, *BRIEF)


@probe
def trace_json(at):
    trace = at.folder / "recorded.npz"
    printed = at.json("trace", at.store, "--text", at.text, "-o", trace, *WINDOWS, "--threads", 1)
    with np.load(trace) as arrays:
        return {"printed": printed, "file": dict(arrays)}


@probe
def balance_json(at):
    placement = at.folder / "placement.json"
    options = "--order", "recorded", "--tokens", 16, "--policy", "vanilla", "--sglang", placement
    printed = at.json("balance", at.trace, "--devices", 2, *options)
    return {"printed": printed, "file": json.loads(placement.read_text())}


@probe(slow=True)
def doctor_json(at):
    return at.json("doctor", "--width", 64, "--expert-width", 32, "-o", at.folder / "hardware.toml")


@probe
def experiment_options(at):
    usage = reproduce("--help")
    names = re.search(r"\n  NAME +(.*?)\n\n", usage, re.DOTALL)[1]
    return dict.fromkeys(re.findall(r"(?<!\S)--?[a-z][\w-]*", usage) + re.findall(r"\w+", names))


@probe(slow=True)
def experiment_json(at):
    reproduce("drift", "--quick", "--traces", at.trace, "-o", at.folder / "results")
    return json.loads((at.folder / "results" / "drift.json").read_text())


@probe
def model_members(at):
    model, architecture = at.model, at.model.architecture
    ids, fields = tiny.tokens(16) % tiny.END, "experts weights mixing actions refined"
    return members(model, "backend folder is_split is_calibrated default_gate params") | {
        "architecture": members(architecture, "depth width vocabulary context sparse_layers")
        | members(architecture, "parameters")
        | {"experts": members(architecture.experts, "count per_token width")},
        "describe()": model.describe(),
        "encode()": model.encode("Hi"),
        "tokenize()": model.tokenize("Hi"),
        "windows()": model.windows(tiny.text(20), 2, 8, spread=True),
        "logits()": model.logits(ids),
        "routing()": members(model.routing(ids), fields),
    }


@probe
def replies(at):
    model, fields = at.model, "text token_ids stopped refined"
    options = {"max_tokens": 2, "ignore_stop": True}
    [(index, completion)] = model.complete(["Hi"], **options)
    [(place, scores)] = model.score([([1, 2], [3, 4])])
    return {
        "generate(text)": model.generate("Hi", **options),
        "generate(messages)": model.generate([{"role": "user", "content": "Hi"}], **options),
        "generate(ids)": model.generate([1, 2], **options),
        "generate(list)": model.generate(["A", "B"], **options),
        "stream()": members(model.stream("Hi", **options).finish(), fields),
        "complete()": {"index": index} | members(completion, fields),
        "score()": {"index": place, "scores": [members(each, "logprob") for each in scores]},
    }


@probe
def own_loop(at):
    model, gate, ids = at.model, at.model.gate("top:1"), np.arange(2, dtype=np.int32)
    first, cache = model.prefill(model.new_cache(sequences=2, capacity=32), ["A", "B"], gate)
    step = jax.jit(model.step)
    logits, cache, routing = step(model.params, cache, first.argmax(-1), gate)
    batch = moejax.Batch(ids, sequence=0 * ids, position=ids, phase=0 * ids, outputs=ids[1:])
    chosen, cache, _ = step(model.params, cache, batch, gate)
    model.check(cache)
    return {
        "prefill()": first,
        "step()": logits,
        "step(batch)": chosen,
        "routing": members(routing, "experts weights actions refined"),
        "cache": members(cache, "status"),
    }


@probe
def candidates(at):
    seen, sizes = {}, {}

    class Watcher(moejax.Gate):
        level: float = 1.0
        needs_norms = True

        def __call__(self, candidates):
            names = "weights experts layer layers phase position sequence stream_norm"
            sizes.update(zip(candidates.weights.shape, "TK", strict=True))
            for name, value in members(candidates, f"{names} activation_norms").items():
                seen[f"{name}[{', '.join(sizes[size] for size in np.shape(value))}]"] = None
            return candidates.activation_norms >= self.level

    at.model.routing(np.arange(16), Watcher().replace(level=2.0))
    return seen


@probe
def evaluate_result(at):
    result = moejax.evaluate(at.model, tiny.text(20), reference=at.model, windows=1, window_size=32)
    fields = "kl kl_error perplexity reference_perplexity top1 mean_refined host_bytes_per_token"
    difference, error = result.minus(other=result)
    return members(result, f"{fields} divergences") | {
        "minus()": [difference, error],
        "summary()": result.summary(),
    }


@probe
def plan_result(at):
    plan = moejax.plan("kimi-k2", "paper-h100", gates=["all"])
    figures = "base_share device_bytes host_bytes memory_bytes disk_bytes"
    return members(plan, "fits notes") | {
        "footprint": members(plan.footprint, f"{figures} dense_bytes base_bytes refinement_bytes"),
        "estimates": {
            gate: members(each, " ".join(plan.summary()["estimates"][gate]))
            for gate, each in plan.estimates.items()
        },
        "summary()": plan.summary(),
    }


@probe
def store_results(at):
    written = {
        "convert()": moejax.convert(at.checkpoint, at.folder / "converted"),
        "synthesize()": moejax.synthesize(at.checkpoint, at.folder / "made", layers=1, changes={}),
    }
    return {
        name: {"folder": each.folder, "summary()": each.summary()} for name, each in written.items()
    }


@probe
def replay_result(at):
    topology = {"slots": 1, "group": 2, "pool": None, "nodes": 1, "expert_groups": 1}
    options = {"cost": moejax.CostModel.load("paper"), "order": "recorded", "tokens": 16}
    result = moejax.replay(at.trace, "vanilla", devices=2, **options, **topology)
    fields = "balance balance_by_step bytes_per_step step_seconds tokens filled"
    arrays = moejax.rebalance_experts(np.ones((2, 4)), 4, 1, 1, 2)
    return members(result, fields) | {
        "summary()": result.summary(),
        "rebalance_experts()": dict(enumerate(arrays)),
    }


@probe(slow=True)
def measurements(at):
    model, text, calls = stores.load(at.new_store("function"), "cpu"), tiny.text(100), []
    sensitivity = moejax.Sensitivity(model, model.windows(text, 1, 32), model)
    return {
        "Sensitivity": members(sensitivity, "layer_kl gains"),
        "fit()": members(moejax.fit(model, moejax.Threshold(), text, 1, windows=1), "level"),
        "calibrate()": moejax.calibrate(
            model, text, windows=1, progress=lambda *a: calls.append(a)
        ),
        "calibration": members(model.calibration, "layer_kl gains usage"),
        "progress": dict(zip(["task", "done", "total"], calls[0], strict=True)),
    }


@probe(slow=True)
def mesh_model(at):
    options = {"policy": "waterfill", "slots": 1, "group": 2, "pool": 4, "cluster": "paper"}
    model = moejax.load(at.store, mesh=moejax.distributed.init(), overlap=True, **options)
    return {"generate()": model.generate(["A", "B"], max_tokens=2), "describe()": model.describe()}


KEY, TEXT, CHAT = "a key", "/v1/completions", "/v1/chat/completions"
SERVER = {"name": "tiny", "gate": "top:1", "host": "127.0.0.1", "port": 0, "api_key": KEY}
SERVER |= {"origins": ("null",), "max_body_bytes": 4096, "cache_tokens": 256, "context": 64}
SERVER |= {"max_tokens": 8, "sequences": 1, "max_queue": 8, "chunk": 32, "run_seconds": 0}
SERVER |= {"grace": 5}
_COMMON = {"model": "tiny", "gate": "top:2", "max_tokens": 2, "temperature": 0.7, "top_p": 0.9}
_COMMON |= {"top_k": 5, "min_p": 0.1, "seed": 1, "n": 2, "stop": ["never"], "stop_token_ids": []}
_COMMON |= {"ignore_eos": True, "return_token_ids": True}
_PROMPT = _COMMON | {"prompt": "Hi", "echo": True, "logprobs": 1}
_MESSAGES = _COMMON | {"max_completion_tokens": 2, "logprobs": True, "top_logprobs": 1}
_MESSAGES["messages"] = [
    *({"role": role, "content": ""} for role in ("system", "developer", "assistant")),
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "A"},
]
_STREAM = {"stream": True}
_STREAM["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
_IDLE = {"user": "A", "metadata": {}, "store": False, "service_tier": "auto", "suffix": ""}
_IDLE |= {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "best_of": 1}
_IDLE |= {"logit_bias": {}, "tools": [], "tool_choice": "none", "min_tokens": 0, "anything": None}
_IDLE |= {"response_format": {"type": "text"}, "skip_special_tokens": True}
REQUESTS = {
    "completion": (TEXT, _PROMPT),
    "completion stream": (TEXT, _PROMPT | _STREAM),
    "chat": (CHAT, _MESSAGES),
    "chat stream": (CHAT, _MESSAGES | _STREAM),
    "scoring ids": (TEXT, _PROMPT | {"prompt": [[1, 2], [3, 4]], "max_tokens": 0, "n": 1}),
    "gate in the name": (TEXT, {"model": "tiny@top:2", "prompt": "Hi", "max_tokens": 1}),
    "fields that change nothing": (TEXT, {"prompt": "Hi", "max_tokens": 1} | _IDLE),
    "unknown field": (TEXT, _PROMPT | {"no_such_field": 1}),
    "unknown model": (TEXT, _PROMPT | {"model": "another"}),
    "long reply": (TEXT, _PROMPT | {"max_tokens": 9}),
    "large body": (TEXT, _PROMPT | {"user": "A" * 4096}),
    "no key": ("/v1/models", None, ""),
    "health": ("/health", None, ""),
    "models": ("/v1/models",),
    "one model": ("/v1/models/tiny",),
    "tokenizer_info": ("/tokenizer_info",),
    "tokenize": ("/tokenize", {"model": "tiny", "prompt": "Hi", "add_special_tokens": False}),
    "detokenize": ("/detokenize", {"model": "tiny", "tokens": [1, 2]}),
    "metrics": ("/metrics",),
}


def _ask(url, path, body=None, key=KEY):
    """The status, the media type and the content, each as a key."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text, media = response.read().decode(), response.headers.get_content_type()
    if media == "text/event-stream":
        *events, last = re.findall(r"^data: (.*)", text, re.MULTILINE)
        content = {"events": [json.loads(each, object_hook=_fixed) for each in events], last: None}
    elif media == "application/json":
        content = json.loads(text, object_hook=_fixed)
    else:
        content = {
            " ".join([family.type, sample.name, *map("=".join, labels)]): None
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name.startswith("moejax_") and not sample.name.endswith("_created")
            for labels in [[each for each in sample.labels.items() if each[0] != "le"]]
        }
    return {f"status {response.status}": None, media: None} | content


def _fixed(fields):
    """Drops the keys that are tokens, and makes keys of the values that clients branch on."""
    if "token_logprobs" in fields:
        fields["top_logprobs"] = [each and [*each.values()] for each in fields["top_logprobs"]]
    named = [key for key in ("object", "role", "type", "code") if fields.get(key)]
    return fields | {f"{key}={fields[key]}": None for key in named}


@probe
def server(at):
    from moejax.serving.server import running

    with running(at.model, **SERVER) as url:
        return {name: _ask(url, *request) for name, request in REQUESTS.items()}
