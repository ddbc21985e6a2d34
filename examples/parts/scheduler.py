"""Deciding on the host which tokens each step of continuous batching takes, and in which pages their keys lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Limits:
    pages: int
    page_size: int
    batch: int
    """How many requests run at once."""
    step_tokens: int
    most_pages: int
    """The most pages that one request may have."""


def pages_for(prompt_tokens: int, max_tokens: int, page_size: int) -> int:
    """The last new token never goes through the model, and so needs no slot."""
    return -(-(prompt_tokens + max(max_tokens - 1, 0)) // page_size)


class Step(NamedTuple):
    """Each running request has a row, and some of the tokens."""

    ids: Ints
    """A negative id stands for the token that row `id + batch` chose last, as the host may not have seen it yet."""
    positions: Ints
    slots: Ints
    """For each token, its page times the page size, plus its place in that page."""
    requests: Ints
    counts: Ints
    """For each row, its tokens in this step."""
    lengths: Ints
    """For each row, its tokens in the cache after this step."""
    table: Ints
    """For each row, its pages."""
    choosing: Ints
    """The requests that get a new token. Only the last row can be left out, when it has more of its prompt to come."""


class Scheduler:
    """Requests start in order. Each gets all its pages when it starts, so one that runs never waits or is dropped."""

    def __init__(self, prompts: Sequence[Sequence[int]], max_tokens: int, limits: Limits) -> None:
        self.limits, self.needs = limits, [pages_for(len(prompt), max_tokens, limits.page_size) for prompt in prompts]
        if max(self.needs) > min(limits.pages, limits.most_pages):
            raise ValueError("a request that can never get its pages would wait for ever")
        self.prompt_ids = np.concatenate([np.array(prompt, np.int64) for prompt in prompts])
        self.sizes = np.array([len(prompt) for prompt in prompts])
        self.firsts, self.ends = np.cumsum(self.sizes) - self.sizes, self.sizes + max_tokens - 1
        self.cached, self.last_rows = np.zeros_like(self.sizes), np.zeros_like(self.sizes)
        self.free, self.started = list(range(limits.pages)), 0
        self.running, self.table = np.zeros(0, np.int64), np.zeros((0, limits.most_pages), np.int64)

    @property
    def has_work(self) -> bool:
        return len(self.running) > 0 or self.started < len(self.needs)

    def _wanted(self) -> Ints:
        """For each running request, the rest of its prompt, or else the one token that it chose last."""
        wanted: Ints = np.maximum(self.sizes[self.running] - self.cached[self.running], 1)
        return wanted

    def _admit(self) -> None:
        """Start requests while there is a row, a token of the step and enough pages for the next one."""
        while (
            self.started < len(self.needs)
            and (need := self.needs[self.started]) <= len(self.free)
            and len(self.running) < self.limits.batch
            and self._wanted().sum() < self.limits.step_tokens
        ):
            row = np.zeros((1, self.limits.most_pages), np.int64)
            row[0, :need] = [self.free.pop() for _ in range(need)]
            self.running, self.table = np.append(self.running, self.started), np.concatenate([self.table, row])
            self.started += 1

    def end(self, requests: Ints | list[int]) -> None:
        """Free the rows and pages of any of `requests` that still run. Steps run in order, so the next may use them."""
        ending = np.isin(self.running, requests)
        for request, row in zip(self.running[ending], self.table[ending], strict=True):
            self.free += row[: self.needs[request]].tolist()
        self.running, self.table = self.running[~ending], self.table[~ending]

    def next_step(self) -> Step:
        self._admit()
        running, counts, page_size = self.running, self._wanted(), self.limits.page_size
        counts[-1] = min(counts[-1], self.limits.step_tokens - counts[:-1].sum())
        lengths, rows = self.cached[running] + counts, np.repeat(np.arange(len(running)), counts)
        positions, owners = np.arange(len(rows)) + (lengths - np.cumsum(counts))[rows], running[rows]
        of_prompt = self.prompt_ids.take(self.firsts[owners] + positions, mode="clip")
        ids = np.where(positions < self.sizes[owners], of_prompt, self.last_rows[owners] - self.limits.batch)
        slots = self.table[rows, positions // page_size] * page_size + positions % page_size
        step = Step(
            ids, positions, slots, running, counts, lengths, self.table, running[lengths >= self.sizes[running]]
        )
        self.cached[running], self.last_rows[running] = lengths, np.arange(len(running))
        self.end(running[lengths == self.ends[running]])
        return step
