"""Reflect and retry at test time. An episode's record holds its first attempt, and the later ones apart."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from unstuck.agent.episodes import Episode
from unstuck.agent.retries import Retrier
from unstuck.evaluation.records import episode_record
from unstuck.runs.folder import Record

Play = Callable[[Iterable[Episode]], Iterator[Episode]]


def with_retries(
    play: Play, jobs: Iterator[Episode], retrier: Retrier, attempts: int, width: int
) -> Iterator[tuple[Episode, list[Record]]]:
    """Each attempt goes back into the one before. A success is known from the reward, as in training."""
    while firsts := list(play(islice(jobs, width))):
        open_ones = [(first, first, list[Record]()) for first in firsts]
        for _ in range(attempts - 1):
            yield from ((first, later) for first, last, later in open_ones if not _failed(last))
            failed = [one for one in open_ones if _failed(one[1])]
            plans = retrier.plan([last for _, last, _ in failed], must_fail=True)
            for _ in play(plan.retry for plan in plans if plan.retry):
                pass
            open_ones = []
            for (first, _, later), (review, retry, _) in zip(failed, plans, strict=True):
                if retry is None:  # no request for a review fitted the context
                    yield first, later
                else:
                    open_ones.append((first, retry, [*later, _record(retry, review.text if review else None)]))
        yield from ((first, later) for first, _, later in open_ones)


def _failed(episode: Episode) -> bool:
    return episode.end not in ("success", "error") and bool(episode.decisions)


def _record(retry: Episode, review: str | None) -> Record:
    whole = episode_record("", retry)
    kept = {key: whole[key] for key in ("end", "reason", "error", "reward", "success", "progress", "diverged")}
    return {"pivot": retry.own_turn, "review": review} | kept | {"turns": whole["turns"][retry.own_turn :]}
