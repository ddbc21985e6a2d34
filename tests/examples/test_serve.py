import codecs
import json

import llama
import numpy as np
import pytest
import serve
from made_up import overflowing_at, reciter, spelled, write_model

import xnpy
from parts import llama_model
from parts.lines import read_lines
from parts.paged_model import PagedModel
from parts.program import ExampleError
from parts.sampling import Sampler
from parts.scheduler import Limits, Scheduler, pages_for

PROMPTS = [np.random.default_rng(size).integers(0, 288, size).tolist() for size in (37, 1, 16, 50, 3, 11)]
ABCD = spelled(b"abcd")


def served(model, limits, sampler, stop_ids=(), *, replay):
    paged = PagedModel(model, limits, sampler, replay=replay)
    for cache in paged.pages:
        # What no request has written must not matter.
        cache[0][...] = cache[1][...] = np.nan
    results = {}
    for _, ended in serve.generate(paged, PROMPTS, range(len(PROMPTS)), 6, stop_ids):
        results |= ended
    return [results[index] for index in range(len(PROMPTS))]


def alone(model, stop_ids=(), **options):
    samplers = (Sampler(**options, seed=seed) for seed in range(len(PROMPTS)))
    return [list(llama.generate(model, each, 6, next(samplers), stop_ids, compile=False)) for each in PROMPTS]


@pytest.mark.filterwarnings("error::xnpy.CompileWarning")
def test_greedy_tokens_equal_those_of_llama(tuned, relative, family):
    model, _ = llama_model.load(relative(family).folder, tuned, xnpy.float32)
    limits = Limits(pages=6, page_size=16, batch=4, step_tokens=20, most_pages=4)
    assert served(model, limits, Sampler(), replay=True) == alone(model)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "min_p": 0.05}], ids=len)
def test_neither_the_limits_nor_early_ends_change_a_result(tuned, relative, options, replay):
    model, _ = llama_model.load(relative("llama").folder, tuned, xnpy.float32)
    unstopped = alone(model, **options)
    stop_ids = {unstopped[0][0], unstopped[2][3]}
    wanted = alone(model, stop_ids, **options)
    assert len(wanted[0]) == 1 and 6 in map(len, wanted)
    for limits in Limits(4, 16, 6, 128, 4), Limits(9, 32, 6, 7, 2), Limits(99, 16, 40, 128, 4):
        assert served(model, limits, Sampler(**options), stop_ids, replay=replay) == wanted


@pytest.mark.parametrize("seed", range(20))
def test_the_scheduler_keeps_its_limits_and_takes_each_token_once(seed):
    random = np.random.default_rng(seed)
    prompts = [random.integers(0, 99, size).tolist() for size in random.integers(1, 60, 12)]
    max_tokens, batch = random.integers(1, 9, 2).tolist()
    limits = Limits(int(random.integers(5, 15)), 16, batch, batch + int(random.integers(40)), 5)
    scheduler, seen, holders = Scheduler(prompts, max_tokens, limits), [[] for _ in prompts], {}
    while scheduler.has_work:
        step = scheduler.next_step()
        assert len(step.ids) <= limits.step_tokens and len(step.requests) <= batch and step.counts.min() > 0
        for request, id, position, slot in zip(np.repeat(step.requests, step.counts), *step[:3], strict=True):
            assert position == len(seen[request]) and 0 <= slot < 16 * limits.pages
            holders[slot] = request, position
            seen[request].append(max(id, -1))
        for request, row, length in zip(step.requests, step.table, step.lengths, strict=True):
            assert all(holders[16 * row[at // 16] + at % 16] == (request, at) for at in range(length))
    assert seen == [prompt + [-1] * (max_tokens - 1) for prompt in prompts]
    assert sorted(scheduler.free) == list(range(limits.pages))


def test_the_cache_is_no_larger_than_the_job_or_the_default(relative, monkeypatch):
    model, _ = llama_model.load(relative("llama").folder, xnpy.backend("cpu"), xnpy.float32)

    def limits(*flags):
        flags = "--prompts", "unread", "--page-size", "16", "--max-tokens", "6", *flags
        return serve.limits_for(serve.arguments().parse_args(flags), model, PROMPTS)

    assert limits() == limits("--pages", "999", "--batch", "999") == Limits(12, 16, 6, 118, 4)
    assert limits("--batch", "2").pages == 7
    monkeypatch.setattr(serve, "GIB", 1)
    assert limits().pages == pages_for(50, 6, 16)


@pytest.fixture
def run(example, tmp_path):
    def run(lines, *flags, weights=None):
        (tmp_path / "prompts.txt").write_text(lines, encoding="utf-8")
        folder = write_model(tmp_path, weights or reciter([*ABCD, 2]), config={"max_position_embeddings": 64})
        return example(serve, "--model", folder, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 4, *flags)

    return run


def test_results_come_in_the_files_order_and_as_text(run, tuned):
    status, output, messages = run("\x1b[Ha\n\nc\nb", "--backend", tuned.name)
    assert (status, output) == (0, "[line 1]\n\\x1b[Habcd\n\n[line 3]\ncd\n\n[line 4]\nbcd\n\n")
    assert "3 of 3 prompts, 9 new tokens" in messages and "tokens/s" in messages


@pytest.mark.parametrize(("count", "text"), [(0, ""), (1, "b"), (2, "bc")])
def test_few_new_tokens(run, count, text):
    status, output, _ = run("a", "--json", "--max-tokens", count)
    assert (status, json.loads(output)["results"]) == (0, [{"line": 1, "text": text, "token_ids": ABCD[1 : count + 1]}])


def test_prompts_that_are_too_long_are_reported_and_the_others_finish(run, tuned):
    flags = "--json", "--pages", 2, "--page-size", 16, "--backend", tuned.name
    status, output, messages = run(f"a\n{'a' * 28}\n{'a' * 59}\n{'a' * 27}\n", *flags)
    results = json.loads(output)["results"]
    assert status == 2 and [each.get("text") for each in results] == ["bcd", None, None, "bcd"]
    assert "need 3 pages, but the cache has 2" in results[1]["error"] and "context of 64" in results[2]["error"]
    assert all(each in messages for each in ("line 2: the prompt's 30 tokens", "line 3: ", "2 of 4 prompts could not"))
    assert run("a" * 99)[:2] == (2, "")


@pytest.mark.parametrize("flags", [(), ("--temperature", 0.5)])
def test_an_overflow_ends_only_its_own_prompt(run, tuned, flags):
    flags = *flags, "--dtype", "float16", "--backend", tuned.name, "--pages", 2
    status, output, messages = run("a\nc\nc", *flags, weights=overflowing_at(ABCD[1], [*ABCD, 2]))
    assert (status, output) == (2, "[line 2]\ncd\n\n[line 3]\ncd\n\n")
    assert "line 1: the logits of new token 2 are NaN" in messages


def test_a_line_has_the_seed_that_its_number_gives(example, relative, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\n\nhi\n")
    flags = "--model", relative("llama").folder, "--json", "--max-tokens", 5, "--temperature", 1, "--min-p", 0.1
    results = json.loads(example(serve, *flags, "--prompts", tmp_path / "prompts.txt", "--seed", 7)[1])["results"]
    wanted = [json.loads(example(llama, *flags, "--prompt", "hi", "--seed", seed)[1])["token_ids"] for seed in (7, 9)]
    assert [each["token_ids"] for each in results] == wanted and wanted[0] != wanted[1]


@pytest.mark.parametrize(("flags", "message"), [(["--chat"], "chat template"), (["--page-size", 24], "multiple of 16")])
def test_a_fault_of_the_whole_job_is_said_once(run, flags, message):
    status, output, messages = run("a\nb\n", *flags)
    assert (status, output, messages.count(message)) == (2, "", 1)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_file_as_editors_save_it(tmp_path, mark, end):
    lines = [mark + b"one ", b"", b" \t", mark + "naïve\u2028\x0c\x85two".encode()]
    for last in b"", end, end + end:
        (tmp_path / "file").write_bytes(end.join(lines) + last)
        assert read_lines(tmp_path / "file") == {1: "one ", 4: "naïve\u2028\x0c\x85two"}


@pytest.mark.parametrize(
    ("data", "message"),
    [("a\nnaïve".encode("latin-1"), "line 2 .* not UTF-8 at the byte 0xef"), ("a".encode("utf-16"), "is in UTF-16"),
     ("a".encode("utf-32"), "is in UTF-32"), ("a".encode("utf-16-le"), "zero bytes"), (b"\r\n \n", "holds no text"),
     (None, "cannot read")],
)  # fmt: skip
def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, data, message):
    if data:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(ExampleError, match=message):
        read_lines(tmp_path / "file")
