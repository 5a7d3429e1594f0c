import json
import re
import shlex
import shutil
import socket
import statistics
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from benchmarks import distserve
from minidist import ModelSpec
from minidist.cli import build_parser, main
from minidist.common import plugins
from minidist.common.flags import flag, given
from minidist.common.options import EngineOptions, ReplicaLayout
from minidist.engine.scheduler import Step
from minidist.model.resolve import resolve
from minidist.tools import bench
from minidist.tools.cost import DEVICES, Estimate, Shape
from minidist.tools.goodput import Sample, Targets, highest_rate, summarize
from minidist.tools.plan import split_verdict
from minidist.tools.profile import Probe, Profile, StepClock, solve, terms, time_steps
from minidist.tools.search import Candidate, Ranked, Search, Side
from minidist.tools.simulator import Simulator
from minidist.tools.workload import Arrival, Load, preset_lengths, read_load
from tests.processes import ROOT, free_port
from tests.serving.running import KEY, serving_here
from tests.tiny import edit_config, greedy

LLAMA_8B, LLAMA_405B = (str(ROOT / "examples/models" / name) for name in ("llama-3.1-8b", "llama-3.1-405b"))


def spec_of(model):
    return resolve(model, EngineOptions()).spec


class OneSecond:
    spec = ModelSpec(
        **dict.fromkeys(["vocab_size", "hidden_size", "num_heads", "num_kv_heads", "head_dim", "mlp_size"], 1),
        num_layers=2,
        max_positions=1000,
    )

    def stage_seconds(self, layout, shape):
        return [1 / layout.pp] * layout.pp

    def kv_tokens(self, layout):
        return 1000


@pytest.mark.parametrize("utilization", [0.3, 0.7])
@pytest.mark.parametrize("pp", [1, 2])
def test_the_simulator_agrees_with_an_md1_queue(utilization, pp):
    """With one request a step, the first stage is a server with fixed service time 1 / pp."""
    options = EngineOptions(max_num_batched_tokens=1, pipeline_parallel_size=pp)
    arrivals, service = Load([(1, 1)]).arrivals(utilization * pp, 20_000), 1 / pp
    waits = [0]  # By Lindley's recursion, which is quick enough to reach the closed form.
    for earlier, later in pairwise(arrivals):
        waits.append(max(0, waits[-1] + service - (later.time - earlier.time)))
    assert statistics.fmean(waits) == pytest.approx(utilization / (2 * (1 - utilization)) * service, rel=0.08)
    samples = Simulator(options, OneSecond()).run(arrivals[:500])
    assert [sample.ttft - 1 for sample in samples] == pytest.approx(waits[:500], abs=1e-6)


@pytest.mark.parametrize(("every", "short_ends_at"), [(None, 42), (16, 18)])
def test_the_simulator_consults_a_policy_again_if_it_asks(monkeypatch, every, short_ends_at):
    policy = plugins.Policy(lambda seq: seq.num_output_tokens, every)
    monkeypatch.setitem(plugins.SCHEDULING_POLICIES, "least", policy)
    options = EngineOptions(max_num_seqs=1, scheduling_policy="least", num_cpu_blocks=8)
    long, short = Simulator(options, OneSecond()).run([Arrival(0, [1], 40), Arrival(0.5, [2], 2)])
    assert (short.token_times[-1], long.num_tokens) == (short_ends_at, 40)
    assert ("swap_out" in dict(long.events)) == bool(every)


def test_a_simulated_policy_reads_each_requests_own_parameters(monkeypatch):
    monkeypatch.setitem(plugins.SCHEDULING_POLICIES, "shortest", plugins.Policy(lambda seq: seq.params.max_tokens))
    options = EngineOptions(max_num_seqs=1, scheduling_policy="shortest")
    long, short = Simulator(options, OneSecond()).run([Arrival(0, [1], 5), Arrival(0, [2], 2)])
    assert (short.ttft, long.ttft) == (1, 3)


def test_a_policy_that_fails_ends_the_plan_with_its_error(monkeypatch, capsys):
    monkeypatch.setitem(plugins.SCHEDULING_POLICIES, "broken", plugins.Policy(lambda seq: 1 / 0))
    assert main(["plan", "--model", LLAMA_8B, "--gpu", "h100", "--scheduling-policy", "broken"]) == 2
    assert "'broken' failed: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_a_short_run_has_the_mean_lengths_of_its_load(seed):
    load = Load(preset_lengths((64, 16), 512), seed=seed)
    arrivals = load.arrivals(1, 60)
    means = statistics.fmean(len(a.prompt) for a in arrivals), statistics.fmean(a.max_tokens for a in arrivals)
    assert means == pytest.approx(load.mean_lengths, rel=0.03)


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_arrivals_have_the_rate_and_burstiness_asked_for(burstiness):
    times = [arrival.time for arrival in Load([(1, 1)], burstiness).arrivals(5, 20_000)]
    gaps = [b - a for a, b in pairwise(times)]
    assert statistics.fmean(gaps) == pytest.approx(0.2, rel=0.01)
    assert statistics.stdev(gaps) / 0.2 == pytest.approx(burstiness, rel=0.1, abs=1e-6)


def test_latency_counts_from_the_arrival_and_a_failure_is_a_miss():
    samples = [Sample(0, [1, 1.1, 1.2], 3), Sample(0, [3, 3.1], 2), Sample(0, [1, 2], 2), Sample(0, error="refused")]
    run = summarize(1, samples, Targets(ttft=2, tpot=0.5))
    assert (run["attainment"], run["failed"], run["ttft"]["p50"]) == (0.25, 1, 1)


@pytest.mark.parametrize(("limit", "found"), [(0.01, 0), (0.3, 0.3), (7, 7), (500, 100)])
def test_the_search_finds_where_attainment_crosses_its_target(limit, found):
    rate = highest_rate(lambda rate: 1 - 0.1 * rate / limit, 0.9, start=1, tolerance=0.1, limits=(0.1, 100))
    assert rate == pytest.approx(found)


@pytest.mark.parametrize(("name", "tp"), distserve.THEIRS)
def test_estimated_steps_are_near_distserves_measurements(name, tp):
    estimate = distserve.estimate(name)
    for step, milliseconds in zip(distserve.STEPS, distserve.THEIRS[name, tp], strict=True):
        if milliseconds:
            assert distserve.step_milliseconds(estimate, tp, *step) == pytest.approx(milliseconds, rel=0.3)


@pytest.mark.parametrize(("tp", "tokens"), [(2, 11_600), (4, 78_500)])
def test_estimated_pools_are_near_distserves(tp, tokens):
    assert distserve.estimate("opt-66b").kv_tokens(ReplicaLayout(tp=tp)) == pytest.approx(tokens, rel=0.3)


def test_the_fit_recovers_known_costs(model):
    spec, true = spec_of(model), [0.01, 1e-4, 2e-4, -1e-4, 0, 1e-6, 1e-3, 1e-8, 1e-4]
    shapes = [Shape(n, n, n * c, 0, 0) for n in range(1, 40) for c in (10, 300)]
    shapes += [Shape(n, p, 0, p, n * n / p / 2) for n in (50, 200, 900) for p in (1, 2, 5)]
    steps = [
        (shape, sum(w * term for w, term in zip(true, terms(spec, shape, 1, True), strict=True))) for shape in shapes
    ]
    assert solve(spec, steps) == pytest.approx(true, abs=1e-9)


def test_a_step_is_timed_from_the_one_before_unless_the_replica_was_idle():
    clock, scheduler = StepClock(), SimpleNamespace(replica=0, waiting=[])
    for begin, end, scheduler.running in [(0, 10, ["a sequence"]), (12, 20, []), (50, 55, [])]:
        clock.on_step_begin(scheduler, step := Step(1, 1, None), begin)
        clock.on_step_end(scheduler, step, end)
    assert [seconds for _, seconds in clock.steps] == [10, 10, 5]


def test_a_probe_has_steps_that_mix_prompts_with_decodes(start):
    with start(speculative_config={"method": "none"}) as llm:  # As in a profile. Draft tokens would pass for a prompt.
        shapes = [shape for shape, _ in time_steps(llm, [Probe(3, 5, 56, 8)])]
    assert sum(shape.prompts for shape in shapes) == 15
    assert any(shape.prompts and shape.decode_context for shape in shapes)


def test_ceilings_rank_deep_pipelines_as_the_simulator_does():
    """A large chunk holds up every step in the pipeline with it, so small chunks in fewer stages win."""
    spec = spec_of(LLAMA_405B)
    search = Search(Estimate(spec, DEVICES["a10g"], 4), Load([(750, 40)]), Targets(25, 1), [], None)
    candidates = [Candidate((Side(tp, pp),), budget) for tp, pp, budget in ((8, 6, 128), (4, 12, 128), (8, 6, 2048))]
    ceilings = {c: search._decode_ceiling(*c.sides, c.budget, with_prompts=True) for c in candidates}
    best, *others = candidates

    def passes(candidate, rate):
        return search.targets.share(search.simulator(candidate).run(search.load.arrivals(rate, 200))) >= 0.9

    assert max(ceilings, key=ceilings.get) == best
    assert not any(passes(candidate, 1.3 * ceiling) for candidate, ceiling in ceilings.items())
    assert passes(best, rate := 0.8 * ceilings[best]) and not any(passes(other, rate) for other in others)


@pytest.mark.parametrize(
    ("colocated", "split", "verdict"),
    [
        (1.5, 1, "Not splitting wins, by 50%."),
        (1, 1.11, "Splitting wins, by 11%."),
        (1, 1.09, "Splitting and not splitting tie"),
        (1.09, 1, "Splitting and not splitting tie"),
        (1, 0, "Not splitting wins: no layout of the other kind"),
    ],
)
def test_a_difference_under_a_tenth_is_a_tie(colocated, split, verdict):
    goodputs = {Candidate((Side(1, 1),), 512): colocated, Candidate((Side(1, 1), Side(1, 1)), 512): split}
    ranking = [Ranked(goodput, candidate, candidate, None) for candidate, goodput in goodputs.items() if goodput]
    assert split_verdict(sorted(ranking, reverse=True)).startswith(verdict)


def test_plan_reports_latency_and_memory_and_a_command_that_serve_accepts(capsys):
    flags = "--gpu a10g --hosts 1 --devices-per-host 2 --workload 300:6 --ttft 1 --tpot 0.045 --num-requests 30"
    assert main(["plan", "--model", LLAMA_8B, *flags.split()]) == 0
    report = capsys.readouterr().out
    assert "well-tuned GPU engine" in report and "not a measured minidist" in report
    header, *lines = (re.split(r"  +", line) for line in report.split("\n\n")[1].splitlines()[:-2])
    first, *others = (dict(zip(header, line, strict=True)) for line in lines)
    split = next(row for row in others if row["layout"].startswith("prefill"))
    margin = int(re.search(r"^Not splitting wins, by (\d+)%", report, re.MULTILINE)[1])
    assert 1 + margin / 100 == pytest.approx(float(first["goodput"]) / float(split["goodput"]), rel=0.02)
    assert (first["weights"], split["weights"]) == ("7.5 GiB", "15.0 GiB") and first["KV"].endswith("MiB")
    assert 60 < int(split["TTFT"].split("/")[0]) < 1000 and 30 < int(split["TPOT"].split("/")[0]) < 45
    arguments = build_parser().parse_args(shlex.split(report.splitlines()[-1])[1:])
    replicas = EngineOptions(**given(arguments, EngineOptions)).replicas()
    assert replicas == [ReplicaLayout(tp=2)]


def planned(tmp_path, layout=""):
    flags = "--gpu a10g --hosts 1 --devices-per-host 2 --workload 300:6 --ttft 1 --tpot 0.045 --num-requests 12"
    assert main(["plan", "--model", LLAMA_8B, *flags.split(), *layout.split(), f"--output={tmp_path}/p.json"]) == 0
    return json.loads((tmp_path / "p.json").read_text())["rows"]


def test_plan_saves_its_rows_and_ranks_a_named_layout_among_its_own(tmp_path, capsys):
    rows = planned(tmp_path, "--prefill tp=1 --decode tp=1 --max-num-batched-tokens 300")
    (named,) = (row for row in rows if row["named"])
    assert named["options"] == {"prefill": "tp=1,pp=1,dp=1", "decode": "tp=1,pp=1,dp=1", "max_num_batched_tokens": 300}
    assert 0 < named["ttft"]["p50"] < 1 and named["weight_bytes"] == pytest.approx(16.06e9, rel=0.01)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "(yours)" in line)
    assert f" {named['goodput']:.3g} " in line and named["goodput"] > 0
    own = [row for row in rows if not row["named"]]
    best = " ".join(f"{flag(name)} {value}" for name, value in own[0]["options"].items())
    assert planned(tmp_path, best) == [own[0] | {"named": True}, *own[1:]]


def test_a_named_layout_gets_the_goodput_that_the_search_would_give_it():
    cost = Estimate(spec_of(LLAMA_8B), DEVICES["a10g"], 8)
    search = Search(cost, Load([(300, 6)]), Targets(1, 0.045), [1], 8, num_requests=12)
    for found in {ranked.candidate.is_split: ranked for ranked in search.rank()}.values():
        (alone,) = replace(search, tp_sizes=[]).rank(Candidate.of(EngineOptions(**found.candidate.options)))
        assert (alone.candidate, alone.per_device) == (found.candidate, pytest.approx(found.per_device))


def test_a_named_layout_that_meets_the_targets_at_no_rate_is_still_shown(tmp_path):
    last = planned(tmp_path, "-tp 1 --max-num-batched-tokens 2")[-1]
    assert (last["named"], last["goodput"], last["ttft"]) == (True, 0, None)


def test_naming_a_checkpoints_own_quantization_changes_no_plan(tmp_path, capsys):
    folder = shutil.copytree(LLAMA_8B, tmp_path / "awq")
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    command = f"plan --model {folder} --gpu a10g --hosts 1 --devices-per-host 1 --workload 20:4 --num-requests 9"
    assert main(command.split()) == 0
    report = capsys.readouterr().out
    assert main([*command.split(), "--quantization", "awq"]) == 0
    assert capsys.readouterr().out == report and "4.1 GiB" in report


def test_a_files_lengths_are_those_of_the_requests_that_run_would_make(llm, model, tmp_path):
    messages, tools = [{"role": "user", "content": "hi"}], [{"type": "function", "function": {"name": "f"}}]
    rows = [{"prompt": "hello", "max_tokens": 4}, {"messages": messages}, {"prompt": "hi", "tools": tools}]
    rows += [{"custom_id": "a", "body": {"messages": messages, "max_completion_tokens": 7}}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    load = read_load(build_parser().parse_args(["bench", "--model", model, "--input", str(tmp_path / "in.json")]))
    chat, with_tools = (len(llm.chat(messages, greedy(1), tools=t)[0].prompt_token_ids) for t in (None, tools))
    assert load(1000).lengths == [(6, 4), (chat, 16), (with_tools, 16), (chat, 7)] and with_tools > chat


def test_plan_finds_an_adapters_base_model_as_the_engine_does(tmp_path, capsys):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": LLAMA_405B, "r": 8, "lora_alpha": 8}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    assert main(["plan", "--model", str(tmp_path), "--gpu", "a10g", "--hosts", "1"]) == 1
    assert "The model (756.0 GiB)" in capsys.readouterr().err


FORMAT_1 = {  # A profile as the first release wrote it.
    "format": 1,
    "spec": [259, 48, 3, 6, 2, 17664],
    "options": {"threads_per_rank": 1},
    "devices": 2,
    "weights": {"1": [0.01, 1e-3, 0, 0, 0, 1e-6, 0, 0, 0]},
    "copy_rate": 1e9,
    "memory": 1e8,
    "weight_bytes": 2,
    "kv_bytes": 2,
}


def test_a_profile_of_format_1_still_opens(model, tmp_path, capsys):
    (tmp_path / "p.json").write_text(json.dumps(FORMAT_1))
    profile = Profile.load(str(tmp_path / "p.json"), spec_of(model))
    assert profile.stage_seconds(ReplicaLayout(), Shape(10, 0, 1000, 0, 0)) == [pytest.approx(0.021)]
    flags = ["--profile", str(tmp_path / "p.json"), "--workload", "20:4", "--num-requests", "9"]
    assert main(["plan", "--model", model, *flags]) == 0
    assert "--threads-per-rank 1" in capsys.readouterr().out
    assert main(["plan", "--model", model, *flags, "-tp", "2"]) == 2 and "only TP 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "damaged"),
        ("[1]", "damaged"),
        (json.dumps(FORMAT_1 | {"weights": {"1": [1]}}), "damaged"),
        (json.dumps(FORMAT_1 | {"memory": "a lot"}), "damaged"),
        (json.dumps({"format": 2}), "Upgrade"),
        (json.dumps(FORMAT_1 | {"spec": [1]}), "another model"),
    ],
)
def test_a_bad_profile_is_refused(model, tmp_path, capsys, content, message):
    (tmp_path / "p.json").write_text(content)
    assert main(["plan", "--model", model, "--profile", str(tmp_path / "p.json")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"plan --model {LLAMA_405B} --gpu a10g --hosts 2 --devices-per-host 4", "needs at least"),
        (
            f"plan --model {LLAMA_8B} --gpu a10g --hosts 1 --tpot 0.001 --workload 20:4 --num-requests 9",
            "The nearest is",
        ),
        (f"plan --model {LLAMA_8B} --tflops 100", "--memory-gbps"),
        (f"plan --model {LLAMA_8B} --gpu a10g --hosts 1 -dp 9", "takes 9 devices, but there are 8"),
        (f"plan --model {LLAMA_405B} --gpu h100 -tp 2", "cannot hold the model"),
        (f"plan --model {LLAMA_8B} --gpu a10g --output /no/such/folder/p.json", "cannot write"),
        ("bench --url http://127.0.0.1:PORT", "No OpenAI-compatible server answers"),
        ("bench --url http://127.0.0.1:PORT --dtype float32", "cannot go with --url"),
        ("bench --workload essays", "sharegpt"),
    ],
)
def test_what_cannot_be_done_says_what_to_change(capsys, command, message):
    assert main(command.replace("PORT", str(free_port())).split()) != 0
    assert message in capsys.readouterr().err


@pytest.mark.processes
def test_plan_fits_saves_and_reloads_a_profile(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("minidist.tools.profile.PROBES", [Probe(4, 2, 40, 4), Probe(1, 1, 1200, 2)])
    flags = "--device cpu --dtype float32 --workload 20:4 --devices-per-host 2 --num-requests 9 --ttft 60 --tpot 60"
    command = ["plan", "--model", model, *flags.split(), "--profile", str(tmp_path / "p.json")]
    assert main([*command, "--fit"]) == 0
    fitted = capsys.readouterr().out
    assert main(command) == 0 and capsys.readouterr().out == fitted
    assert "with fitted step times" in fitted and "GPU engine" not in fitted
    assert Profile.load(str(tmp_path / "p.json"), spec_of(model)).kv_bytes == 4


@pytest.mark.processes
def test_bench_searches_saves_plots_and_splits_latency_by_phase(model, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "hello", "max_tokens": 4}\n{"prompt": [1, 2, 3], "max_tokens": 4}\n')
    files = [f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/r.json", f"--plot={tmp_path}/r.png"]
    flags = "--decode tp=1 --num-requests 10 --ttft 60 --tpot 60"
    assert main(["bench", "--model", model, *flags.split(), *files]) == 0
    saved = json.loads((tmp_path / "r.json").read_text())
    assert saved["format"] == 1 and saved["goodput"] == saved["runs"][-1]["rate"] > 0
    phases = saved["runs"][0]["mean_seconds_in"]
    assert [name for name, seconds in phases.items() if seconds > 0] == ["queueing", "prefill", "migration", "decode"]
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    report = capsys.readouterr().out
    assert f"{saved['goodput']:.3g} requests/s. Saturated" in report and "raise --num-requests" in report
    assert saved["goodput_is_lower_bound"] and "only a lower bound" in report


def test_a_goodput_is_no_lower_bound_once_a_higher_rate_has_missed(model, tmp_path, monkeypatch, capsys):
    def one_second_each(llm, arrivals):
        return Simulator(EngineOptions(max_num_seqs=1), OneSecond()).run(arrivals)

    monkeypatch.setattr("minidist.tools.bench.run_on_engine", one_second_each)
    flags = f"--workload 4:2 --burstiness 0 --rate 0.1 9 --num-requests 9 --tpot 2 --output {tmp_path}/r.json"
    assert main(["bench", "--model", model, "--no-worker-processes", *flags.split()]) == 0
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (saved["goodput"], saved["goodput_is_lower_bound"]) == (0.1, False)
    assert "lower bound" not in capsys.readouterr().out
    records = [(record["arrival"], record["ttft"], record["tpot"]) for record in saved["runs"][0]["records"]]
    assert records == [pytest.approx((10 * number, 1, 1)) for number in range(1, 10)]


def test_bench_speculates_only_when_asked(model, monkeypatch):
    drafted, run = [], bench.run_on_engine

    def noted(llm, arrivals):
        samples = run(llm, [arrival._replace(prompt=list(range(256))) for arrival in arrivals])
        drafted.append(llm.stats().draft_tokens)
        return samples

    monkeypatch.setattr(bench, "run_on_engine", noted)
    flags = "--no-worker-processes --workload 4:40 --rate 1000 --num-requests 1"
    command = ["bench", model, *flags.split()]
    assert main(command) == 0 and drafted[-1] == 0
    assert main([*command, "--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}']) == 0 and drafted[-1]


def bench_server(server, folder, workload, count):
    flags = f"--api-key {KEY} --workload {workload} --rate 1000 --num-requests {count} --ttft 60 --tpot 60"
    status = main(["bench", "--url", server.url, "--output", str(folder / "r.json"), *flags.split()])
    (run,) = json.loads((folder / "r.json").read_text())["runs"]
    return status, run


def test_bench_loads_a_server_and_counts_refusals_as_misses(llm, tmp_path):
    with serving_here(llm, max_queued_requests=2) as server:
        status, run = bench_server(server, tmp_path, "20:100", 20)
    assert status == 1 and 0 < run["failed"] < 20 and run["attainment"] == pytest.approx(1 - run["failed"] / 20)
    assert sum(record["ttft"] is None and "429" in record["error"] for record in run["records"]) == run["failed"]


def test_bench_goes_direct_when_a_proxy_is_set(llm, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as proxy, serving_here(llm) as server:
        proxy.bind(("127.0.0.1", 0))  # It does not listen, so it would refuse every connection.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        status, run = bench_server(server, tmp_path, "8:2", 2)
    assert (status, run["attainment"]) == (0, 1)
